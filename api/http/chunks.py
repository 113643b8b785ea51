"""A stream of a chat or a completion, in OpenAI's chunks."""

from collections.abc import Iterator
from typing import Any

from haloq.api.http.errors import CallError
from haloq.api.wire.deltas import Delta
from haloq.api.wire.endpoints import Json
from haloq.api.wire.long_json import json_text

_HEAD = ("id", "object", "created", "model", "system_fingerprint")


class Chunks:
    def __init__(self, choices: int, with_usage: bool) -> None:
        self._choices, self._with_usage = choices, with_usage
        self._head: Json = {}
        self._is_chat = False

    def begin(self, head: Json) -> Iterator[str]:
        self._head = {name: head[name] for name in _HEAD} | ({"usage": None} if self._with_usage else {})
        self._is_chat = head["object"] == "chat.completion"
        if self._is_chat:
            self._head["object"] = "chat.completion.chunk"
            for index in range(self._choices):
                yield self._chunk({"index": index, "delta": {"role": "assistant", "content": ""}})

    def add(self, delta: Delta) -> Iterator[str]:
        name = "reasoning_content" if delta.kind == "reasoning" else "content"
        text = {"delta": {name: delta.text}} if self._is_chat else {"text": delta.text}
        yield self._chunk({"index": delta.choice, **text})

    def end(self, body: Json) -> Iterator[str]:
        """The last chunk of a choice has its log-probabilities, and the very last has haloq's own fields."""
        own = {name: value for name, value in body.items() if name not in (*_HEAD, "choices", "usage")}
        for choice in body["choices"]:
            for number, call in enumerate(choice.pop("message", {}).get("tool_calls", ())):
                yield self._chunk(
                    {"index": choice["index"], "delta": {"tool_calls": [{"index": number, **call}]}}
                )
            no_text: Json = {"delta": {}} if self._is_chat else {"text": ""}
            yield self._chunk(choice | no_text, **own if choice["index"] == self._choices - 1 else {})
        if self._with_usage:
            yield _event(self._head | {"choices": [], "usage": body["usage"]})
        yield "data: [DONE]\n\n"

    def fail(self, error: CallError) -> Iterator[str]:
        yield _event({"error": error.fields})

    def _chunk(self, choice: Json, **more: Any) -> str:
        return _event(self._head | {"choices": [{"logprobs": None, "finish_reason": None} | choice]} | more)


def _event(data: Json) -> str:
    return f"data: {json_text(data)}\n\n"
