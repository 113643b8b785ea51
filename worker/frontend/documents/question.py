"""A request with `split_document` or `evidence`: its last message is a document, and then a question."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from haloq.api.sources.questions import Json, text_part
from haloq.api.wire.answer_fields import FieldPath, field_paths, schemas_at
from haloq.api.wire.bodies import ChatBody, parse_body
from haloq.api.wire.fields import invalid
from haloq.api.wire.source import Request
from haloq.worker.engine.sequence import Tokens, common_length
from haloq.worker.frontend.documents.scans import without_images
from haloq.worker.frontend.evidence.picking import PICK_TOKENS, wording
from haloq.worker.frontend.frontend import (
    DEFAULT_THINKING_TOKENS,
    ContextError,
    Frontend,
)
from haloq.worker.frontend.responses import Prepared
from haloq.worker.settings import DEFAULT_ANSWER_TOKENS

# A pick keeps these, since they shape the start of the prompt. Its reply is begun, so it does not reason.
_SHAPING_FIELDS = ("model", "messages", "reasoning_effort", "thinking", "think_level")


@dataclass(frozen=True)
class DocumentQuestion:
    frontend: Frontend
    request: Request
    seed: int
    submitted_at: float
    warnings: tuple[str, ...] = ()  # about how the document was read

    @property
    def document(self) -> list[Json]:
        content = self.request.body["messages"][-1]["content"]
        return [] if isinstance(content, str) else list(content[:-1])

    @property
    def text(self) -> str:
        content = self.request.body["messages"][-1]["content"]
        return content if isinstance(content, str) else str(content[-1]["text"])

    @property
    def wants_evidence(self) -> bool:
        return self.request.body.get("evidence") not in (None, False)

    @cached_property
    def schema(self) -> Json | None:
        return self.parsed().answer_schema

    def description(self, path: FieldPath) -> str:
        """What the schema says of a field."""
        return next(
            (str(each["description"]) for each in schemas_at(self.schema, path) if "description" in each), ""
        )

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
        return self._prompt(self.body([text_part("x")], text, **changes))

    def prepare_body(self, body: Json, grammar: str = "") -> Prepared:
        name, url = self.request.digest[:24], self.request.url
        prepared = self.frontend.prepare(
            name, url, body, seed=self.seed, submitted_at=self.submitted_at, grammar=grammar
        )
        return replace(prepared, warnings=[*self.warnings, *prepared.warnings])

    def prepare(self, document: list[Json], text: str, **changes: Any) -> Prepared:
        """The job has a fork point at the document's end, where the other questions will start from."""
        prepared = self.prepare_body(self.body(document, text, **changes))
        if not document:
            return prepared
        opening = common_length(*(self.prompt_without_document(letter, **changes) for letter in "ab"))
        end = len(prepared.job.prompt) - (len(self.prompt_without_document(text, **changes)) - opening)
        return replace(prepared, job=replace(prepared.job, fork_points=(end,)))

    def prepare_pick(self, document: list[Json], path: FieldPath, grammar: str, value: str = "") -> Prepared:
        """The job in which the model picks the passage for a field, or for the value that it was given."""
        return self.prepare_body(self._pick_body(document, path, value), grammar)

    def pick_tokens(self) -> int:
        """What the longest pick needs beside its document. The few tokens more allow for the joint."""
        if not self.wants_evidence:
            return 0
        paths = sorted(
            field_paths(self.schema), key=lambda path: len(f"{path}{self.description(path)}".encode())
        )
        return (
            PICK_TOKENS
            + 8
            + max(len(self._prompt(self._pick_body([text_part("x")], path))) for path in paths[-8:])
        )

    def _pick_body(self, document: list[Json], path: FieldPath, value: str = "") -> Json:
        text, opening = wording(self.text, path, self.description(path), value)
        body = self.body(document, text)
        body["messages"].append({"role": "assistant", "content": opening, "prefix": True})
        kept = {name: body[name] for name in _SHAPING_FIELDS if name in body}
        return kept | {"temperature": 0, "max_tokens": PICK_TOKENS, "logprobs": True}

    def _prompt(self, body: Json) -> Tokens:
        return self.frontend.prompt(parse_body(self.request.url, body), self.submitted_at)


@dataclass(frozen=True)
class Fitting:
    """Its answer is one job, and its quotes are others."""

    question: DocumentQuestion
    prepared: Prepared


@dataclass(frozen=True)
class TooLong:
    question: DocumentQuestion
    error: ContextError  # to raise if splitting cannot help


def prepare_request(
    frontend: Frontend, request: Request, seed: int, submitted_at: float
) -> Prepared | Fitting | TooLong:
    """Takes any request. Raises `RequestError`."""
    request, warnings = (request, []) if frontend.has_vision else without_images(request)
    label = request.label or {}
    # The caller of a live call sees the response alone.
    notes = [] if "file" in label else label.get("notes", [])
    question = DocumentQuestion(frontend, request, seed, submitted_at, (*notes, *warnings))
    may_split = bool(request.body.get("split_document"))
    if not (may_split or question.wants_evidence):
        return question.prepare_body(request.body)
    _check(request)
    try:
        prepared = question.prepare(question.document, question.text)
        _require_room(question, len(prepared.job.prompt), question.answer_tokens() if may_split else 1)
    except ContextError as error:
        if not may_split:
            raise
        return TooLong(question, error)
    return Fitting(question, prepared) if question.wants_evidence else prepared


def _require_room(question: DocumentQuestion, prompt_tokens: int, answer_tokens: int) -> None:
    needed, purpose = prompt_tokens + answer_tokens, "an answer"
    if question.wants_evidence:
        document_tokens = prompt_tokens - len(question.prompt_without_document(question.text))
        needed, purpose = max((needed, purpose), (document_tokens + question.pick_tokens(), "a quote"))
    if needed > question.frontend.context:
        message = (
            f"The prompt has {prompt_tokens} tokens, which leaves no room for {purpose}. Raise --context."
        )
        raise ContextError(message, "messages", needed)


def _check(request: Request) -> None:
    body = parse_body(request.url, request.body)
    assert isinstance(body, ChatBody)
    last, field = body.messages[-1], "split_document" if body.split_document else "evidence"
    if last.role != "user" or len(last.content) < 1 + body.split_document or not last.content[-1].text:
        raise invalid(field, "the last message must be a user's, with a document and then a question")
    spans = body.evidence and body.evidence.spans
    if spans and spans[-1].end > sum(len(part.text or "") for part in last.content):
        raise invalid("evidence", "a span reaches past the text of the last message")
