"""A request with `split_document`: its last message is a document, and then a question as the last part."""

from dataclasses import dataclass, replace
from typing import Any

from haloq.api.sources.questions import Json, text_part
from haloq.api.wire.bodies import ChatBody, parse_body
from haloq.api.wire.errors import RequestError
from haloq.api.wire.source import Request
from haloq.worker.engine.sequence import Tokens, common_length
from haloq.worker.frontend.frontend import (
    DEFAULT_ANSWER_TOKENS,
    DEFAULT_THINKING_TOKENS,
    ContextError,
    Frontend,
)
from haloq.worker.frontend.responses import Prepared


@dataclass(frozen=True)
class DocumentQuestion:
    frontend: Frontend
    request: Request
    seed: int
    submitted_at: float

    @property
    def document(self) -> list[Json]:
        return list(self.request.body["messages"][-1]["content"][:-1])

    @property
    def text(self) -> str:
        return str(self.request.body["messages"][-1]["content"][-1]["text"])

    def parsed(self) -> ChatBody:
        """All but the document."""
        body = parse_body(self.request.url, self.body([], self.text))
        assert isinstance(body, ChatBody)
        return body

    def answer_tokens(self) -> int:
        """The room that a document must leave."""
        body = self.parsed()
        thinks = self.frontend.format.reply(body).end_of_reasoning is not None
        usual = DEFAULT_THINKING_TOKENS if thinks else DEFAULT_ANSWER_TOKENS
        return body.token_limit or max(1, min(usual, self.frontend.context // 8))

    def body(self, document: list[Json], text: str, **changes: Any) -> Json:
        *earlier, last = self.request.body["messages"]
        messages = [*earlier, last | {"content": [*document, text_part(text)]}]
        return self.request.body | changes | {"messages": messages}

    def prompt_without_document(self, text: str, **changes: Any) -> Tokens:
        body = parse_body(self.request.url, self.body([text_part("x")], text, **changes))
        return self.frontend.prompt(body, self.submitted_at)

    def prepare_body(self, body: Json) -> Prepared:
        name, url = self.request.digest[:24], self.request.url
        return self.frontend.prepare(name, url, body, seed=self.seed, submitted_at=self.submitted_at)

    def prepare(self, document: list[Json], text: str, **changes: Any) -> Prepared:
        """The job marks the document's end, where the other questions will start from."""
        prepared = self.prepare_body(self.body(document, text, **changes))
        opening = common_length(*(self.prompt_without_document(letter, **changes) for letter in "ab"))
        end = len(prepared.job.prompt) - (len(self.prompt_without_document(text, **changes)) - opening)
        return replace(prepared, job=replace(prepared.job, reuse_points=(end,)))


@dataclass(frozen=True)
class TooLong:
    question: DocumentQuestion
    error: ContextError  # to raise if splitting cannot help


def prepare_request(
    frontend: Frontend, request: Request, seed: int, submitted_at: float
) -> Prepared | TooLong:
    """Takes any request. Raises `RequestError`."""
    question = DocumentQuestion(frontend, request, seed, submitted_at)
    if not request.body.get("split_document"):
        return question.prepare_body(request.body)
    _check(frontend, request)
    try:
        prepared = question.prepare(question.document, question.text)
    except ContextError as error:
        return TooLong(question, error)
    prompt_tokens, answer_tokens = len(prepared.job.prompt), question.answer_tokens()
    if prompt_tokens + answer_tokens <= frontend.context:
        return prepared
    message = f"The prompt has {prompt_tokens} tokens, which leaves no room for an answer. Raise --context."
    return TooLong(question, ContextError(message, "messages", prompt_tokens + answer_tokens))


def _check(frontend: Frontend, request: Request) -> None:
    body = parse_body(request.url, request.body)
    assert isinstance(body, ChatBody)
    last = body.messages[-1]
    if last.role != "user" or len(last.content) < 2 or not last.content[-1].text:
        raise RequestError(
            "split_document: the last message must be a user's, with a document and then a question",
            param="split_document",
        )
    if (pages := (request.label or {}).get("scanned_pages")) and not frontend.has_vision:
        others = f", like {len(pages) - 1} more" if len(pages) > 1 else ""
        raise RequestError(
            f"page {pages[0]} is a scan or a picture{others}, and this model has no vision. "
            "Use a model with --vision, or run OCR on the file",
            "unsupported_parameter",
        )
