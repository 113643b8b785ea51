"""A stream of a chat or a completion, in OpenAI's chunks."""

from collections.abc import Iterator
from typing import Any

from haloq.api.http.errors import CallError
from haloq.api.wire.deltas import SCORE_COLUMNS, Delta
from haloq.api.wire.endpoints import Json
from haloq.api.wire.long_json import json_text

_HEAD = ("id", "object", "created", "model", "system_fingerprint")


class Chunks:
    def __init__(self, choices: int, with_usage: bool) -> None:
        self._choices, self._with_usage = choices, with_usage
        self._head: Json = {}
        self._is_chat = False
        self._named_calls: set[tuple[int, int]] = set()

    def begin(self, head: Json) -> Iterator[str]:
        self._head = {name: head[name] for name in _HEAD} | ({"usage": None} if self._with_usage else {})
        self._is_chat = head["object"] == "chat.completion"
        if self._is_chat:
            self._head["object"] = "chat.completion.chunk"
            for index in range(self._choices):
                yield self._chunk({"index": index, "delta": {"role": "assistant", "content": ""}})

    def add(self, delta: Delta) -> Iterator[str]:
        name, scores = "reasoning_content" if delta.kind == "reasoning" else "content", delta.scores
        piece: Json
        if delta.call:
            piece = {"delta": {"tool_calls": [self._call_piece(delta.choice, delta.call, delta.text)]}}
        elif self._is_chat:
            logprobs = {"content": [], "refusal": None, name: scores} if scores else None
            piece = {"delta": {name: delta.text} if delta.text else {}, "logprobs": logprobs}
        else:
            columns = dict(zip(SCORE_COLUMNS, zip(*scores, strict=True), strict=True)) if scores else None
            piece = {"text": delta.text, "logprobs": columns}
        yield self._chunk({"index": delta.choice, **piece})

    def end(self, body: Json) -> Iterator[str]:
        """The last choice's last chunk has haloq's own fields."""
        own = {name: value for name, value in body.items() if name not in (*_HEAD, "choices", "usage")}
        for choice in body["choices"]:
            rest = {name: value for name, value in choice.items() if name not in ("message", "logprobs")}
            no_text: Json = {"delta": {}} if self._is_chat else {"text": ""}
            yield self._chunk(rest | no_text, **own if choice["index"] == self._choices - 1 else {})
        if self._with_usage:
            yield _event(self._head | {"choices": [], "usage": body["usage"]})
        yield "data: [DONE]\n\n"

    def fail(self, error: CallError) -> Iterator[str]:
        yield _event({"error": error.fields})

    def _call_piece(self, choice: int, call: Json, arguments: str) -> Json:
        """Only the first has the id and the name, since clients join all the strings that they get."""
        if (choice, call["index"]) in self._named_calls:
            return {"index": call["index"], "function": {"arguments": arguments}}
        self._named_calls.add((choice, call["index"]))
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _chunk(self, choice: Json, **more: Any) -> str:
        return _event(self._head | {"choices": [{"logprobs": None, "finish_reason": None} | choice]} | more)


def _event(data: Json) -> str:
    return f"data: {json_text(data)}\n\n"
