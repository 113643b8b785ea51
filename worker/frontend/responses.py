"""Finished answers as OpenAI's response bodies."""

import codecs
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain, islice
from typing import Any

from haloq.api.wire.deltas import Delta, Transcript
from haloq.api.wire.endpoints import Wording
from haloq.api.wire.messages import NAMESPACE_SEPARATOR
from haloq.worker.engine.job import Job, Outcome
from haloq.worker.engine.logprobs import Alternatives
from haloq.worker.frontend.answer import Answer
from haloq.worker.frontend.parser import Call
from haloq.worker.frontend.tokenizer import Tokenizer

Json = dict[str, Any]
Listed = Callable[[Iterator[Any]], Iterable[Any]]
Scores = tuple[float, Alternatives] | None
_SPELLINGS = 4096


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
    _streamed: Transcript = field(default_factory=Transcript)

    def deltas(self) -> Iterator[Delta]:
        """The text that has settled since the last call. Tool calls come whole, with the response."""
        for index, answer in enumerate(() if self.only_echo else self.answers):
            parsed = answer.parser.result() if answer.finished else answer.parser.settled()
            texts = (
                Delta(index, "reasoning", 0, parsed.reasoning if self.with_reasoning else ""),
                Delta(index, "content", 0, self.echo + parsed.content),
            )
            yield from filter(None, map(self._streamed.add, texts))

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
        message: Json = {"role": "assistant", "content": parsed.content, "refusal": None}
        if answer.reasoning_tokens and self.with_reasoning:
            message["reasoning_content"] = parsed.reasoning
        if parsed.calls:
            message["content"] = parsed.content or None
            message["tool_calls"] = [
                {
                    "id": "call_" + _digest(self.job.identity, index, number),
                    "type": "function",
                    **_called(call),
                }
                for number, call in enumerate(parsed.calls)
            ]
        logprobs = self._chat_logprobs(answer, listed) if answer.logprobs else None
        return {"message": message, "logprobs": logprobs}

    @cached_property
    def _spelling(self) -> Callable[[int], tuple[str, list[int]]]:
        """A long answer lists the same tokens thousands of times."""
        token_bytes = self.tokenizer.token_bytes

        def spelling(token: int) -> tuple[str, list[int]]:
            data = token_bytes(token)
            return data.decode(errors="replace"), list(data)

        return lru_cache(_SPELLINGS)(spelling)

    def _chat_logprobs(self, answer: Answer, listed: Listed) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text, data = self._spelling(token)
            return {"token": text, "logprob": logprob, "bytes": data}

        def entries(start: int, stop: int | None) -> Iterator[Json]:
            scored = zip(self._shown_tokens(answer), answer.logprobs, strict=False)
            for token, (own, top) in islice(scored, start, stop):
                yield entry(token, own) | {"top_logprobs": [entry(*other) for other in top]}

        logprobs: Json = {"content": listed(entries(answer.reasoning_tokens, None)), "refusal": None}
        if answer.reasoning_tokens and self.with_reasoning:
            logprobs["reasoning_content"] = listed(entries(0, answer.reasoning_tokens))
        return logprobs

    def _completion_choice(self, answer: Answer, index: int, listed: Listed) -> Json:
        text = self.echo + ("" if self.only_echo else answer.parser.result().content)
        logprobs = self._completion_logprobs(answer, listed) if answer.logprobs else None
        return {"text": text, "logprobs": logprobs}

    def _completion_logprobs(self, answer: Answer, listed: Listed) -> Json:
        def name(token: int) -> str:
            """Tokens are keys here, so parts of characters need names that differ."""
            data = self.tokenizer.token_bytes(token)
            try:
                return data.decode()
            except UnicodeDecodeError:
                return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

        def best(token: int, scores: Scores) -> Json | None:
            return scores and {name(other): value for other, value in [*scores[1], (token, scores[0])]}

        return {
            "tokens": listed(name(token) for token, _, _ in self._scored(answer)),
            "token_logprobs": listed(scores and scores[0] for _, scores, _ in self._scored(answer)),
            "top_logprobs": listed(best(token, scores) for token, scores, _ in self._scored(answer)),
            "text_offset": listed(offset for _, _, offset in self._scored(answer)),
        }

    def _scored(self, answer: Answer) -> Iterator[tuple[int, Scores, int]]:
        """Each token of a completion, with its place in the text."""
        if self.echo and self.job.prompt_top_logprobs is not None:
            prompt = self.job.prompt.tolist()
            scored = chain([None], self.job.prompt_logprobs)  # nothing predicts the first token
            yield from zip(prompt, scored, self._echo_offsets(prompt), strict=True)
        decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), len(self.echo)
        for token, scores in zip(self._shown_tokens(answer), answer.logprobs, strict=False):
            yield token, scores, offset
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

    def _shown_tokens(self, answer: Answer) -> list[int]:
        """Without the token that ended the answer, or those that a stop string took whole."""
        if self.only_echo:
            return []
        tokens = answer.tokens[: len(answer.tokens) - answer.ends_unseen]
        cut_bytes = answer.parser.cut_bytes
        while cut_bytes and tokens and (size := len(self.tokenizer.token_bytes(tokens[-1]))) <= cut_bytes:
            cut_bytes -= size
            tokens.pop()
        return tokens


def _called(call: Call) -> Json:
    namespace, _, name = call.name.rpartition(NAMESPACE_SEPARATOR)
    function = {"function": {"name": name, "arguments": call.arguments}}
    return function | {"namespace": namespace} if namespace else function


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
