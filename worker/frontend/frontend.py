"""Turns a request body into a job for the engine. It needs a model's header and none of its weights."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from haloq.api.wire.bodies import (
    DEFAULT_COMPLETION_TOKENS,
    MOST_ANSWER_LOGPROBS,
    ChatBody,
    CompletionBody,
    parse_body,
)
from haloq.api.wire.endpoints import endpoint_at
from haloq.api.wire.errors import RequestError
from haloq.api.wire.fields import invalid, unsupported
from haloq.api.wire.messages import ImageUrl
from haloq.worker.engine.job import Job
from haloq.worker.engine.sampling import Sampling
from haloq.worker.files.gguf import GgufFile, open_gguf
from haloq.worker.files.layouts.deepseek_checkpoints import key_naming_1017
from haloq.worker.files.layouts.vision import open_vision, read_vision
from haloq.worker.frontend.answer import Answer, AnswerRules
from haloq.worker.frontend.deepseek.markup import MARKERS, VERSIONS
from haloq.worker.frontend.deepseek.prompts import DeepSeekFormat
from haloq.worker.frontend.formats import ChatFormat, Reply, Segment, plain_reply
from haloq.worker.frontend.grammar import Grammars
from haloq.worker.frontend.options import warnings_about, with_options
from haloq.worker.frontend.parser import Phase
from haloq.worker.frontend.responses import Prepared
from haloq.worker.frontend.tagged import markup as tagged
from haloq.worker.frontend.tagged.prompts import TaggedFormat
from haloq.worker.frontend.template import TemplateFormat
from haloq.worker.frontend.token_filter import TokenFilter
from haloq.worker.frontend.tokenizer import Tokenizer
from haloq.worker.layers.image import Image
from haloq.worker.models.families import caveat_of, read_layout
from haloq.worker.settings import DEFAULT_ANSWER_TOKENS, LARGEST_DEFAULT_CONTEXT

if TYPE_CHECKING:
    from haloq.worker.frontend.images.prompts import ImagePrompts

DEFAULT_THINKING_TOKENS = 8192
# A text past both of these is refused unread.
_MOST_CHARACTERS = 1_000_000
_MOST_CHARACTERS_A_TOKEN = 16
_USUAL_CHARACTERS_A_TOKEN = 4
_SAFE_CHARACTERS = 2**16  # a longer text is counted before its tokens are kept
_MOST_PROMPT_LOGPROBS = 2**17
_MOST_ECHOED_TOKENS = 2**20
_MOST_ANSWER_TOKENS = 2**21  # of all the answers to one request


class ContextError(RequestError):
    """The request needs a context of at least `needed_tokens`."""

    def __init__(self, message: str, param: str, needed_tokens: int = 0) -> None:
        super().__init__(message, "context_length_exceeded", param)
        self.needed_tokens = needed_tokens

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.param, self.needed_tokens)


class Frontend:
    def __init__(
        self, model_path: str | Path, context: int | None = None, vision: Path | None = None
    ) -> None:
        file = open_gguf(model_path, header_only=True)
        # A file that holds only a vocabulary need not state a context.
        states_context = file.tensors or any(key.endswith(".context_length") for key in file.metadata)
        self.model_context = file.context_length if states_context else LARGEST_DEFAULT_CONTEXT
        self.context = context or min(self.model_context, LARGEST_DEFAULT_CONTEXT)
        if self.context > self.model_context:
            raise file.error(
                f"its context is {self.model_context} tokens, so --context {context} is too large"
            )
        self.tokenizer, self.format = _chat_format(file)
        self._grammars, self._caveat = Grammars(self.tokenizer), caveat_of(file)
        self._images: ImagePrompts | None = None
        if encoder := open_vision(file, vision, header_only=True):
            # Pillow is slow to load, and most models do without it.
            from haloq.worker.frontend.images import prompts

            self._images = prompts.ImagePrompts(read_vision(encoder, read_layout(file)), self.tokenizer)

    @property
    def has_vision(self) -> bool:
        return self._images is not None

    def prepare(
        self, request_id: str, url: str, body: Any, *, seed: int, submitted_at: float, grammar: str = ""
    ) -> Prepared:
        """`seed` is used when the body has none, and `grammar` holds the answer. Raises `RequestError`."""
        request, endpoint = parse_body(url, body), endpoint_at(url)
        with endpoint.naming_fields():
            prompt, images = self.prompt_and_images(request, submitted_at)
            rules = self._answer_rules(request, len(prompt))
            sampling = self._sampling(request, seed)
        if grammar:
            rules = replace(rules, reply=replace(rules.reply, grammars={Phase.CONTENT: grammar}))
        answers = [Answer(rules, replace(sampling, choice=choice)) for choice in range(request.n)]

        settings = json.dumps([url, request.model_dump(exclude={"model"}), sampling.seed, rules.max_tokens])
        identity = hashlib.sha256((settings + grammar).encode() + prompt.tobytes()).hexdigest()
        job = Job(request_id, prompt, rules.max_tokens, answers, identity, images=images)
        is_past_caveat = self._caveat is not None and len(prompt) > self._caveat.tokens
        return Prepared(
            replace(job, prompt_top_logprobs=_prompt_top_logprobs(request, len(prompt))),
            answers,
            self.tokenizer,
            submitted_at,
            endpoint.is_chat,
            endpoint.answer_wording(body),
            self._echo(request, prompt),
            only_echo=request.max_tokens == 0,
            with_token_ids=request.return_token_ids,
            with_prompt_logprobs=request.prompt_logprobs is not None,
            with_reasoning=not isinstance(request, ChatBody) or request.include_reasoning,
            tokens_as_ids=request.return_tokens_as_token_ids,
            warnings=warnings_about(request, self.tokenizer) + [str(self._caveat)] * is_past_caveat,
        )

    def prompt(self, request: ChatBody | CompletionBody, submitted_at: float) -> NDArray[np.int32]:
        return self.prompt_and_images(request, submitted_at)[0]

    def prompt_and_images(
        self, request: ChatBody | CompletionBody, submitted_at: float
    ) -> tuple[NDArray[np.int32], tuple[Image, ...]]:
        """The ids are negative at the images' positions."""
        images: tuple[Image, ...] = ()
        if isinstance(request, ChatBody):
            parts = (part for message in request.messages for part in message.content)
            texts = (*(part.text or "" for part in parts), *map(str, request.chat_template_kwargs.values()))
            self.refuse_huge(sum(map(len, texts)), "messages")
            tokens, images = self._encode(self.format.render(request, submitted_at), "messages")
        elif isinstance(request.prompt, str):
            tokens = self._encode_completion(request, request.prompt)
        else:
            tokens = request.prompt
            self._require_known(tokens, "prompt")
        if not tokens:
            raise invalid(_prompt_field(request), "is empty")
        if (kept := request.truncate_prompt_tokens) and len(tokens) > kept:
            if images:
                raise unsupported("truncate_prompt_tokens", "cannot cut a prompt that has images")
            tokens = tokens[-kept:] if request.truncation_side == "left" else tokens[:kept]
        return np.array(tokens, np.int32), images

    @property
    def most_characters(self) -> int:
        return max(_MOST_CHARACTERS, self.context * _MOST_CHARACTERS_A_TOKEN)

    def refuse_huge(self, characters: int, field: str) -> None:
        """Before anything copies a text that could never fit."""
        if characters > self.most_characters:
            raise self._too_long(characters, characters // _USUAL_CHARACTERS_A_TOKEN, field)

    def image_tokens(self, image: ImageUrl) -> int:
        """What an image adds to a prompt, with its markers. Reads only the file's header."""
        return len(self._encode([image], "messages")[0])

    def token_ids(self, prompt: NDArray[np.int32]) -> list[int]:
        """A prompt as the model's makers write it, with their image token at the images' positions."""
        ids: list[int] = (
            np.where(prompt < 0, self._images.image_token, prompt) if self._images else prompt
        ).tolist()
        return ids

    def _encode(self, segments: list[Segment], field: str) -> tuple[list[int], tuple[Image, ...]]:
        written = [segment for segment in segments if not isinstance(segment, ImageUrl)]
        if len(written) < len(segments) and not self._images:
            raise unsupported(
                field,
                "this model has no vision, so it cannot take an image_url part. "
                "If it has an image encoder, name that with --vision",
            )
        text = "".join(segment for segment in written if isinstance(segment, str))
        if (
            len(text) > _SAFE_CHARACTERS
            and (count := self.tokenizer.count(text, self.context)) > self.context
        ):
            raise self._too_long(len(text), count, field)
        return (
            self._images.encode(segments) if self._images else (self.tokenizer.encode_segments(written), ())
        )

    def _encode_completion(self, request: CompletionBody, text: str) -> list[int]:
        self.refuse_huge(len(text), "prompt")
        segments = self.tokenizer.with_markers(text) if request.parse_special else [text]
        tokens = self._encode([*segments], "prompt")[0]
        opening = self.tokenizer.opening if request.add_special_tokens else []
        return tokens if request.parse_special and tokens[:1] == opening else opening + tokens

    def _too_long(self, characters: int, tokens: int, field: str) -> ContextError:
        return ContextError(
            f"The prompt has {characters} characters, about {tokens} tokens, but the context is "
            f"{self.context} tokens. Shorten the prompt or raise --context.",
            field,
            tokens,
        )

    def _require_known(self, tokens: list[int], field: str) -> None:
        for token in tokens:
            if not 0 <= token < self.tokenizer.size:
                raise invalid(
                    field, f"the model has no token {token}; its ids end at {self.tokenizer.size - 1}"
                )

    def _answer_rules(self, request: ChatBody | CompletionBody, prompt_tokens: int) -> AnswerRules:
        if isinstance(request, ChatBody):
            reply = self.format.reply(request)
            budget = None if reply.end_of_reasoning is None else request.reasoning_budget
            top_logprobs = request.top_logprobs if request.logprobs else None
        else:
            reply, budget, top_logprobs = plain_reply(self.tokenizer, request), None, request.logprobs
        reply = with_options(reply, request)
        max_tokens = self._max_tokens(request, prompt_tokens, reply, budget)
        _require_bounded(request, max_tokens, top_logprobs)
        if request.min_tokens > max_tokens:
            raise invalid("min_tokens", f"is above the default limit of {max_tokens} tokens; give max_tokens")
        self._require_known(request.stop_token_ids, "stop_token_ids")
        self._require_known(request.allowed_token_ids or [], "allowed_token_ids")
        format_field = "structured_outputs" if request.structured_outputs else "response_format"
        for phase, grammar in sorted(reply.grammars.items(), key=lambda item: item[0] is not Phase.CALLS):
            self._grammars.check(grammar, "tools" if phase is Phase.CALLS else format_field)
        return AnswerRules(
            self.tokenizer,
            self._grammars,
            reply,
            max_tokens,
            budget,
            top_logprobs,
            request.ignore_eos,
            frozenset(request.stop_token_ids),
            request.min_tokens,
            TokenFilter.of(request, self.tokenizer),
            schema=request.answer_schema,
            with_confidence=isinstance(request, ChatBody) and request.evidence is not None,
            stop_repeats=request.stop_repeats,
        )

    def _max_tokens(
        self, request: ChatBody | CompletionBody, prompt_tokens: int, reply: Reply, budget: int | None
    ) -> int:
        least = 1 if budget is None else budget + 2  # the reasoning, its end, and some answer
        limit = 1 if request.max_tokens == 0 else request.token_limit
        if limit and limit < least:
            raise invalid("reasoning_budget", f"{budget} leaves no room for an answer in {limit} tokens")
        if (needed := prompt_tokens + (limit or least)) > self.context:
            allowance = f"may take {limit}" if limit else f"needs at least {least}"
            raise ContextError(
                f"The prompt has {prompt_tokens} tokens and the answer {allowance}, {needed} in all, but the "
                f"context is {self.context} tokens. Shorten the prompt, lower max_tokens or raise --context.",
                _prompt_field(request),
                needed,
            )
        if isinstance(request, CompletionBody):
            default = DEFAULT_COMPLETION_TOKENS
        elif reply.end_of_reasoning is None:
            default = DEFAULT_ANSWER_TOKENS
        else:
            default = DEFAULT_THINKING_TOKENS if budget is None else budget + DEFAULT_ANSWER_TOKENS
        return limit or min(default, self.context - prompt_tokens)

    def _sampling(self, request: ChatBody | CompletionBody, seed: int) -> Sampling:
        logit_bias = {int(token): bias for token, bias in request.logit_bias.items()}
        self._require_known(list(logit_bias), "logit_bias")
        return Sampling(
            seed=seed if request.seed is None else request.seed,
            temperature=request.temperature,
            top_k=request.top_k,
            top_p=self.format.default_top_p if request.top_p is None else request.top_p,
            min_p=request.min_p,
            frequency_penalty=request.frequency_penalty,
            presence_penalty=request.presence_penalty,
            repetition_penalty=request.repetition_penalty,
            logit_bias=logit_bias,
        )

    def _echo(self, request: ChatBody | CompletionBody, prompt: NDArray[np.int32]) -> str:
        if not request.echo:
            return ""
        if isinstance(request, ChatBody):
            last = request.messages[-1]
            return "\n".join(part.text or "" for part in last.content) if last.role == "assistant" else ""
        if isinstance(request.prompt, str) and len(prompt) != request.truncate_prompt_tokens:
            return request.prompt
        return self.tokenizer.decode(prompt.tolist())


def _require_bounded(request: ChatBody | CompletionBody, max_tokens: int, alternatives: int | None) -> None:
    tokens = request.n * max_tokens
    if request.n > 1 and tokens > _MOST_ANSWER_TOKENS:
        raise invalid(
            "n", f"the answers could have {tokens} tokens, and the limit is {_MOST_ANSWER_TOKENS} in all"
        )
    if alternatives is not None and (count := tokens * (alternatives + 1)) > MOST_ANSWER_LOGPROBS:
        raise invalid(
            "top_logprobs" if isinstance(request, ChatBody) and alternatives else "logprobs",
            f"the answers could have {count} log-probabilities, and the limit is {MOST_ANSWER_LOGPROBS}; "
            "ask for fewer alternatives or answers, or lower max_tokens",
        )


def _prompt_top_logprobs(request: ChatBody | CompletionBody, prompt_tokens: int) -> int | None:
    """The prompt's share of a response is bounded, since each answer of a completion repeats it."""
    alternatives, field, tokens = request.prompt_logprobs, "prompt_logprobs", prompt_tokens
    if isinstance(request, CompletionBody):
        tokens *= request.n
        if (request.echo or request.return_token_ids) and tokens > _MOST_ECHOED_TOKENS:
            raise invalid("n", f"the answers may repeat {_MOST_ECHOED_TOKENS} tokens of the prompt in all")
        if request.echo and request.logprobs is not None:
            alternatives, field = request.logprobs, "logprobs"
    if alternatives is not None and (count := tokens * (alternatives + 1)) > _MOST_PROMPT_LOGPROBS:
        raise invalid(
            field,
            f"the prompt would have {count} log-probabilities, and the limit is {_MOST_PROMPT_LOGPROBS}; "
            "ask for fewer alternatives or answers",
        )
    return alternatives


def _chat_format(file: GgufFile) -> tuple[Tokenizer, ChatFormat]:
    """A family needs a format of its own only for thinking or tools, or if its files hold no template."""
    if version := VERSIONS.get(file.architecture):
        tokenizer = Tokenizer(file, MARKERS)
        return tokenizer, DeepSeekFormat(tokenizer, replace(version, is_1017=bool(key_naming_1017(file))))
    template = file.text("tokenizer.chat_template", "")
    if file.architecture in tagged.ARCHITECTURES:
        tokenizer = Tokenizer(file, tagged.MARKERS)
        return tokenizer, TaggedFormat(tokenizer, template)
    tokenizer = Tokenizer(file)
    return tokenizer, TemplateFormat(tokenizer, template)


def _prompt_field(request: ChatBody | CompletionBody) -> str:
    return "messages" if isinstance(request, ChatBody) else "prompt"
