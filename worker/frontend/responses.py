"""Finished answers as OpenAI's response bodies."""

import codecs
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from haloq.worker.engine.job import Job, Outcome
from haloq.worker.frontend.answer import Answer
from haloq.worker.frontend.tokenizer import Tokenizer

Json = dict[str, Any]


@dataclass(frozen=True)
class Prepared:
    """A request that is ready for the engine."""

    job: Job
    answers: Sequence[Answer]
    tokenizer: Tokenizer
    submitted_at: float
    is_chat: bool
    echo: str = ""

    def response(self, outcome: Outcome, model: str, fingerprint: str) -> Json:
        """Ids and the time come from the request, so a second attempt gives the same ones."""
        if outcome.error:
            raise outcome.error
        choice = self._chat_choice if self.is_chat else self._completion_choice
        prompt_tokens = len(self.job.prompt)
        completion_tokens = sum(len(answer.tokens) for answer in self.answers)
        return {
            "id": self._id("chatcmpl-" if self.is_chat else "cmpl-"),
            "object": "chat.completion" if self.is_chat else "text_completion",
            "created": int(self.submitted_at),
            "model": model,
            "system_fingerprint": fingerprint,
            "choices": [
                {"index": index, **choice(answer, index), "finish_reason": answer.finish_reason}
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

    def _id(self, prefix: str) -> str:
        return prefix + _digest(self.job.id, self.job.identity)

    def _chat_choice(self, answer: Answer, index: int) -> Json:
        parsed = answer.parser.result()
        message: Json = {"role": "assistant", "content": parsed.content, "refusal": None}
        if answer.reasoning_tokens:
            message["reasoning_content"] = parsed.reasoning
        if parsed.calls:
            message["content"] = parsed.content or None
            message["tool_calls"] = [
                {
                    "id": "call_" + _digest(self.job.identity, index, number),
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for number, call in enumerate(parsed.calls)
            ]
        return {"message": message, "logprobs": self._chat_logprobs(answer) if answer.logprobs else None}

    def _chat_logprobs(self, answer: Answer) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self.tokenizer.token_bytes(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        entries = [
            entry(token, own) | {"top_logprobs": [entry(*other) for other in top]}
            for token, (own, top) in zip(self._shown_tokens(answer), answer.logprobs, strict=False)
        ]
        logprobs: Json = {"content": entries[answer.reasoning_tokens :], "refusal": None}
        if answer.reasoning_tokens:
            logprobs["reasoning_content"] = entries[: answer.reasoning_tokens]
        return logprobs

    def _completion_choice(self, answer: Answer, index: int) -> Json:
        text = self.echo + answer.parser.result().content
        return {"text": text, "logprobs": self._completion_logprobs(answer) if answer.logprobs else None}

    def _completion_logprobs(self, answer: Answer) -> Json:
        def name(token: int) -> str:
            """Tokens are keys here, so parts of characters need names that differ."""
            data = self.tokenizer.token_bytes(token)
            try:
                return data.decode()
            except UnicodeDecodeError:
                return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        offset = 0
        for token, (own, top) in zip(self._shown_tokens(answer), answer.logprobs, strict=False):
            logprobs["tokens"].append(name(token))
            logprobs["token_logprobs"].append(own)
            logprobs["top_logprobs"].append({name(other): value for other, value in [*top, (token, own)]})
            logprobs["text_offset"].append(offset)
            if not self.tokenizer.is_control(token):
                offset += len(decoder.decode(self.tokenizer.token_bytes(token)))
        return logprobs

    def _shown_tokens(self, answer: Answer) -> list[int]:
        """Without the token that ended the answer, or those that a stop string took whole."""
        tokens = list(answer.tokens)
        if answer.finish_reason != "length" and tokens[-1] in self.tokenizer.end_tokens:
            tokens.pop()
        cut_bytes = answer.parser.cut_bytes
        while cut_bytes and (size := len(self.tokenizer.token_bytes(tokens[-1]))) <= cut_bytes:
            cut_bytes -= size
            tokens.pop()
        return tokens


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
