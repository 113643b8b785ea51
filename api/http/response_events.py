"""A stream of /v1/responses, in OpenAI's events."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from haloq.api.http.errors import CallError
from haloq.api.wire.deltas import Delta
from haloq.api.wire.endpoints import Json
from haloq.api.wire.long_json import json_text
from haloq.api.wire.responses_output import (
    begun_response,
    call_item,
    message_item,
    reasoning_item,
    settings_of,
)


class ResponseEvents:
    def __init__(self, request: Json) -> None:
        self._settings = settings_of(request)
        self._numbers = count()
        self._response: Json = {}
        self._items: list[Json] = []  # those that have been begun
        self._done = 0
        self._scores: list[Json] = []  # they wait for a text to go with

    def begin(self, head: Json) -> Iterator[str]:
        self._response = begun_response(self._settings, head)
        yield self._event("response.created", response=self._response)
        yield self._event("response.in_progress", response=self._response)

    def add(self, delta: Delta) -> Iterator[str]:
        self._scores += delta.scores if delta.kind == "content" else ()
        if not (delta.text or delta.call):
            return
        if self._index(item := self._empty_item(delta)) is None:
            if self._items:
                yield from self._close(self._items[-1])
            yield from self._open(item)
        item = self._items[-1]
        place = self._place(item)
        if delta.call:
            item["arguments"] += delta.text
            yield self._event("response.function_call_arguments.delta", **place, delta=delta.text)
            return
        part, scores, self._scores = item["content"][0], self._scores, []
        part["text"] += delta.text
        part.get("logprobs", []).extend(scores)
        kind = f"response.{part['type']}.delta"
        yield self._event(kind, **place, content_index=0, delta=delta.text, logprobs=scores)

    def end(self, body: Json) -> Iterator[str]:
        for item in body["output"][self._done :]:
            if self._index(item) is None:
                yield from self._open(item)
            yield from self._close(item)
        yield self._event(f"response.{body['status']}", response=body)

    def fail(self, error: CallError) -> Iterator[str]:
        # OpenAI's client raises only for an event with the member `error`.
        yield self._event(
            "error", **{name: error.fields[name] for name in ("code", "message", "param")}, error=error.fields
        )

    def _empty_item(self, delta: Delta) -> Json:
        token = self._response["id"].removeprefix("resp_")
        if delta.call:
            return call_item(token, delta.call["index"], delta.call)
        return reasoning_item(token, "") if delta.kind == "reasoning" else message_item(token, "", [])

    def _open(self, item: Json) -> Iterator[str]:
        self._items.append(item)
        empty: Json = {"content": []} if "content" in item else {"arguments": ""}
        begun = item | empty | {"status": "in_progress"}
        yield self._event("response.output_item.added", output_index=self._index(item), item=begun)
        for part in item.get("content", ()):
            yield self._event("response.content_part.added", **self._place(item), content_index=0, part=part)

    def _close(self, item: Json) -> Iterator[str]:
        place = self._place(item)
        if item["type"] == "function_call":
            whole = {"name": item["name"], "arguments": item["arguments"]}
            yield self._event("response.function_call_arguments.done", **place, **whole)
        for part in item.get("content", ()):
            whole = {"text": part["text"], "logprobs": part.get("logprobs", [])}
            yield self._event(f"response.{part['type']}.done", **place, content_index=0, **whole)
            yield self._event("response.content_part.done", **place, content_index=0, part=part)
        yield self._event("response.output_item.done", output_index=place["output_index"], item=item)
        self._done += 1

    def _index(self, item: Json) -> int | None:
        return next((index for index, begun in enumerate(self._items) if begun["id"] == item["id"]), None)

    def _place(self, item: Json) -> Json:
        return {"item_id": item["id"], "output_index": self._index(item)}

    def _event(self, kind: str, **fields: Any) -> str:
        data = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return f"event: {kind}\ndata: {json_text(data)}\n\n"
