"""Finished answers as OpenAI's response bodies."""

import codecs
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain, islice
from typing import Any

from haloq.api.wire.deltas import MOST_SCORES, Delta, Kind, in_order
from haloq.api.wire.endpoints import Wording
from haloq.api.wire.messages import NAMESPACE_SEPARATOR
from haloq.worker.engine.job import Job, Outcome
from haloq.worker.engine.logprobs import Alternatives
from haloq.worker.frontend.answer import Answer
from haloq.worker.frontend.parser import Call, Parsed, Phase
from haloq.worker.frontend.tokenizer import Tokenizer

Json = dict[str, Any]
Listed = Callable[[Iterator[Any]], Iterable[Any]]
Scores = tuple[float, Alternatives] | None
_SPELLINGS = 4096


@dataclass
class _Stream:
    """How much of an answer has been streamed."""

    length: int = 0
    scored: Counter[Kind] = field(default_factory=Counter)
    rows: Iterator[tuple[int, Scores, int]] | None = None


@dataclass(frozen=True)
class Prepared:
    """A request that is ready for the engine."""

    job: Job
    answers: Sequence[Answer]
    tokenizer: Tokenizer
    submitted_at: float
    is_chat: bool
    wording: Wording
    echo: str = ""
    only_echo: bool = False  # the engine writes at least one token, which is then not shown
    with_token_ids: bool = False
    with_prompt_logprobs: bool = False
    with_reasoning: bool = True
    warnings: Sequence[str] = ()
    tokens_as_ids: bool = False
    _streams: dict[int, _Stream] = field(default_factory=dict)

    def deltas(self) -> Iterator[Delta]:
        """What has settled since the last call."""
        for index, answer in enumerate(() if self.only_echo else self.answers):
            if not answer.tokens:
                continue
            stream = self._streams.setdefault(index, _Stream())
            parsed = answer.parser.result() if answer.finished else answer.parser.settled()
            reasoning = parsed.reasoning if self.with_reasoning else ""
            content = "" if answer.parser.phase is Phase.REASONING else self.echo + parsed.content
            for part in in_order(index, reasoning, content, self._calls(parsed, index)):
                text, scored = part.text[stream.length - part.offset :], stream.scored[part.kind]
                scores = self._next_scores(answer, stream, part.kind)
                if text or scores:
                    offset = part.offset + len(part.text) - len(text)
                    yield part._replace(offset=offset, text=text, scored=scored, scores=scores)
                stream.length += len(text)
                stream.scored[part.kind] += len(scores)

    def _next_scores(self, answer: Answer, stream: _Stream, kind: Kind) -> list[Any]:
        if not answer.logprobs or kind == "arguments" or (kind == "reasoning" and not self.with_reasoning):
            return []
        shown = self._shown_count(answer)
        start = 0 if kind == "reasoning" else answer.reasoning_tokens
        stop = min(shown, answer.reasoning_tokens) if kind == "reasoning" else shown
        start += stream.scored[kind]
        if self.is_chat:
            return list(self._chat_scores(answer, start, min(stop, start + MOST_SCORES)))
        if kind == "reasoning":
            return []
        stream.rows = stream.rows or self._scored(answer)
        stop += len(self.job.prompt) * self._scores_echo
        rows = islice(stream.rows, max(0, min(stop - start, MOST_SCORES)))
        return [
            (self._name(token), scores and scores[0], self._best(token, scores), offset)
            for token, scores, offset in rows
        ]

    def head(self, model: str, fingerprint: str) -> Json:
        """Ids and the time come from the request, so a second attempt gives the same ones."""
        return {
            "id": self._id("chatcmpl-" if self.is_chat else "cmpl-"),
            "object": "chat.completion" if self.is_chat else "text_completion",
            "created": int(self.submitted_at),
            "model": model,
            "system_fingerprint": fingerprint,
        }

    @cached_property
    def logprobs_bytes(self) -> int:
        """The most that its log-probabilities take until it is answered."""
        job = self.job
        runs = [(job.max_tokens, answer.sampling.top_logprobs) for answer in self.answers]
        runs.append((len(job.prompt), job.prompt_top_logprobs))
        return sum(tokens * (4 + 8 * top) for tokens, top in runs if top is not None)

    def response(self, outcome: Outcome, model: str, fingerprint: str, listed: Listed = list) -> Json:
        """With `iter` for `listed`, what grows with each token is made only as it is read."""
        if outcome.error:
            raise outcome.error
        choice = self._chat_choice if self.is_chat else self._completion_choice
        prompt_tokens = len(self.job.prompt)
        completion_tokens = 0 if self.only_echo else sum(len(answer.tokens) for answer in self.answers)
        body: Json = {
            **self.head(model, fingerprint),
            "choices": [
                {"index": index, **choice(answer, index, listed), "finish_reason": answer.finish_reason}
                for index, answer in enumerate(self.answers)
            ],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": outcome.cached_tokens},
                "completion_tokens_details": {
                    "reasoning_tokens": sum(answer.reasoning_tokens for answer in self.answers)
                },
            },
        }
        if self.only_echo:
            body["choices"] = [choice | {"finish_reason": "length"} for choice in body["choices"]]
        for holder in [body] if self.is_chat else body["choices"]:  # as in vLLM
            if self.with_token_ids:
                holder["prompt_token_ids"] = listed(map(int, self.job.prompt))
            if self.with_prompt_logprobs:
                holder["prompt_logprobs"] = listed(self._prompt_logprobs())
        if self.with_token_ids:
            for each, answer in zip(body["choices"], self.answers, strict=True):
                each["token_ids"] = [] if self.only_echo else list(answer.tokens)
        if flags := [flag for answer in self.answers for flag in answer.flags()]:
            body["flags"] = flags
        if self.answers[0].is_json_string:  # a sheet could not tell it from a text in quotation marks
            body["json_string"] = True
        if confidences := self.answers[0].confidences():
            body["evidence"] = {name: {"confidence": p and round(p, 4)} for name, p in confidences.items()}
        if self.warnings:
            body["warnings"] = list(self.warnings)
        return self.wording(body)

    def _id(self, prefix: str) -> str:
        return prefix + _digest(self.job.id, self.job.identity)

    def _chat_choice(self, answer: Answer, index: int, listed: Listed) -> Json:
        parsed = answer.parser.result()
        message: Json = {"role": "assistant", "content": self.echo + parsed.content, "refusal": None}
        if answer.reasoning_tokens and self.with_reasoning:
            message["reasoning_content"] = parsed.reasoning
        if parsed.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = self._calls(parsed, index)
        logprobs = self._chat_logprobs(answer, listed) if answer.logprobs else None
        return {"message": message, "logprobs": logprobs}

    def _calls(self, parsed: Parsed, index: int) -> list[Json]:
        return [
            {"id": "call_" + _digest(self.job.identity, index, number), "type": "function", **_called(call)}
            for number, call in enumerate(parsed.calls)
        ]

    @cached_property
    def _spelling(self) -> Callable[[int], tuple[str, list[int]]]:
        """A long answer lists the same tokens thousands of times."""
        token_bytes, as_ids = self.tokenizer.token_bytes, self.tokens_as_ids

        def spelling(token: int) -> tuple[str, list[int]]:
            data = token_bytes(token)
            return f"token_id:{token}" if as_ids else data.decode(errors="replace"), list(data)

        return lru_cache(_SPELLINGS)(spelling)

    def _chat_logprobs(self, answer: Answer, listed: Listed) -> Json:
        shown, reasoned = self._shown_count(answer), answer.reasoning_tokens
        logprobs: Json = {"content": listed(self._chat_scores(answer, reasoned, shown)), "refusal": None}
        if reasoned and self.with_reasoning:
            logprobs["reasoning_content"] = listed(self._chat_scores(answer, 0, min(reasoned, shown)))
        return logprobs

    def _chat_scores(self, answer: Answer, start: int, stop: int) -> Iterator[Json]:
        def entry(token: int, logprob: float) -> Json:
            text, data = self._spelling(token)
            return {"token": text, "logprob": logprob, "bytes": data}

        for at in range(start, stop):
            own, top = answer.logprobs[at]
            yield entry(answer.tokens[at], own) | {"top_logprobs": [entry(*other) for other in top]}

    def _completion_choice(self, answer: Answer, index: int, listed: Listed) -> Json:
        text = self.echo + ("" if self.only_echo else answer.parser.result().content)
        logprobs = self._completion_logprobs(answer, listed) if answer.logprobs else None
        return {"text": text, "logprobs": logprobs}

    def _completion_logprobs(self, answer: Answer, listed: Listed) -> Json:
        def scored() -> Iterator[tuple[int, Scores, int]]:
            count = len(self.job.prompt) * self._scores_echo + self._shown_count(answer)
            return islice(self._scored(answer), count)

        return {
            "tokens": listed(self._name(token) for token, _, _ in scored()),
            "token_logprobs": listed(scores and scores[0] for _, scores, _ in scored()),
            "top_logprobs": listed(self._best(token, scores) for token, scores, _ in scored()),
            "text_offset": listed(offset for _, _, offset in scored()),
        }

    def _name(self, token: int) -> str:
        """Tokens are keys in a completion, so parts of characters need names that differ."""
        data = self.tokenizer.token_bytes(token)
        try:
            return f"token_id:{token}" if self.tokens_as_ids else data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _best(self, token: int, scores: Scores) -> Json | None:
        return scores and {self._name(other): value for other, value in [*scores[1], (token, scores[0])]}

    @property
    def _scores_echo(self) -> bool:
        return bool(self.echo) and self.job.prompt_top_logprobs is not None

    def _scored(self, answer: Answer) -> Iterator[tuple[int, Scores, int]]:
        """Each token of a completion, with its place in the text. It follows an answer that still grows."""
        if self._scores_echo:
            prompt = self.job.prompt.tolist()
            scored = chain([None], self.job.prompt_logprobs)  # nothing predicts the first token
            yield from zip(prompt, scored, self._echo_offsets(prompt), strict=True)
        decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), len(self.echo)
        for at, token in enumerate(answer.tokens):
            yield token, answer.logprobs[at], offset
            if answer.parser.shows_control or not self.tokenizer.is_control(token):
                offset += len(decoder.decode(self.tokenizer.token_bytes(token)))

    def _prompt_logprobs(self) -> Iterator[Json | None]:
        """In vLLM's form. A token that is not among the alternatives has no rank."""

        def entry(token: int, logprob: float, rank: int | None) -> Json:
            return {
                str(token): {
                    "logprob": logprob,
                    "rank": rank,
                    "decoded_token": self.tokenizer.decode([token]),
                }
            }

        yield None
        for token, (own, top) in zip(self.job.prompt[1:].tolist(), self.job.prompt_logprobs, strict=True):
            position = entry(token, own, None)
            for rank, other in enumerate(top, start=1):
                position |= entry(*other, rank)
            yield position

    def _echo_offsets(self, prompt: Iterable[int]) -> list[int]:
        """Counted from the end, since a first token or a space may have been put before the sender's text."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        offsets = [0]
        for token in prompt:
            offsets.append(offsets[-1] + len(decoder.decode(self.tokenizer.token_bytes(token))))
        added = offsets.pop() + len(decoder.decode(b"", final=True)) - len(self.echo)
        return [max(0, offset - added) for offset in offsets]

    def _shown_count(self, answer: Answer) -> int:
        """Its tokens, without the one that ended it, or those that a stop string took whole or may yet."""
        if self.only_echo:
            return 0
        tokens, count = answer.tokens, len(answer.tokens) - answer.ends_unseen
        cut_bytes = answer.parser.cut_bytes if answer.finished else answer.parser.open_bytes
        while (
            cut_bytes and count and (size := len(self.tokenizer.token_bytes(tokens[count - 1]))) <= cut_bytes
        ):
            cut_bytes -= size
            count -= 1
        return count


def _called(call: Call) -> Json:
    namespace, _, name = call.name.rpartition(NAMESPACE_SEPARATOR)
    function = {"function": {"name": name, "arguments": call.arguments}}
    return function | {"namespace": namespace} if namespace else function


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
