"""Passes a live call's answer from Redis to its client, and cancels the call if the client leaves."""

import asyncio
import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from haloq.api.http.errors import AsciiJsonResponse, CallError, as_call_error
from haloq.api.store.live import LiveCall
from haloq.api.wire.deltas import Delta, Transcript
from haloq.api.wire.endpoints import Json
from haloq.api.wire.errors import HaloqError, StoreError
from haloq.api.wire.responses_output import as_completion
from haloq.api.wire.results import Result

_CHECK_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0  # with a Redis or a worker that is restarting
_KEEP_ALIVE_SECONDS = 10.0  # so that no proxy gives up during a long prefill
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_News = list[tuple[int, Delta]] | Json | Exception  # deltas, the whole answer, or why there is none


class Events(Protocol):
    """An endpoint's wording of a stream, as server-sent events."""

    def begin(self, head: Json) -> Iterator[str]: ...

    def add(self, delta: Delta) -> Iterator[str]: ...

    def end(self, body: Json) -> Iterator[str]:
        """After all its deltas have been added."""

    def fail(self, error: CallError) -> Iterator[str]: ...


class Relay(Response):
    """The status waits until a worker has accepted the request, so that it can tell of a refusal."""

    def __init__(
        self, call: LiveCall, check_workers: Callable[[], None], choices: int, events: Events | None
    ) -> None:
        """`choices` is their number for each prompt."""
        super().__init__()
        self._call, self._check_workers, self._choices, self._events = call, check_workers, choices, events
        self._transcript = Transcript()
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, news = asyncio.get_running_loop(), asyncio.Queue[_News]()

        def tell(item: _News) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(news.put_nowait, item)

        # A thread of its own goes on renewing the call, however slowly the client reads.
        threading.Thread(target=self._follow, args=[tell], daemon=True).start()
        passing = asyncio.create_task(self._pass_on(news, scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect is left
        try:
            await asyncio.wait([passing, leaving], return_when=asyncio.FIRST_COMPLETED)
            if passing.done():
                passing.result()
        finally:
            passing.cancel()
            leaving.cancel()
            loop.run_in_executor(None, self._call.close)

    def _follow(self, tell: Callable[[_News], None]) -> None:
        call = self._call
        checked_at = sound_at = time.monotonic()
        try:
            while not call.has_ended:
                try:
                    if deltas := call.deltas(_CHECK_SECONDS):
                        tell(deltas)
                    if not call.has_ended and time.monotonic() - checked_at >= _CHECK_SECONDS:
                        checked_at = time.monotonic()
                        call.renew()
                        self._check_workers()
                        sound_at = checked_at
                except (StoreError, CallError) as error:
                    if time.monotonic() - sound_at > _PATIENCE_SECONDS:
                        raise CallError(503, str(error), "unavailable") from None
                    if isinstance(error, StoreError):
                        time.sleep(_CHECK_SECONDS)
            tell(_joined(call.results()))
        except Exception as error:
            tell(error)

    async def _pass_on(
        self, news: "asyncio.Queue[_News]", scope: Scope, receive: Receive, send: Send
    ) -> None:
        events = self._events
        try:
            while not isinstance(item := await self._next(news, send), dict):
                if isinstance(item, Exception):
                    raise item
                for position, delta in item:
                    await self._add(delta._replace(choice=position * self._choices + delta.choice), send)
            if events is None:
                return await AsciiJsonResponse(item)(scope, receive, send)
            await self._begin(item | {"created": item.get("created", item.get("created_at"))}, send)
            for choice in as_completion(item)["choices"]:
                for rest in self._transcript.complete(choice):
                    await _write(send, events.add(rest))
            await _write(send, events.end(item))
        except HaloqError as error:
            if not (events and self._has_begun):
                return await as_call_error(error).response()(scope, receive, send)
            await _write(send, events.fail(as_call_error(error)))
        await send({"type": "http.response.body"})

    async def _next(self, news: "asyncio.Queue[_News]", send: Send) -> _News:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    return await news.get()
            if self._has_begun:
                await _write(send, iter([": waiting\n\n"]))

    async def _add(self, delta: Delta, send: Send) -> None:
        if delta.kind == "head":
            await self._begin(json.loads(delta.text), send)
        elif self._events and self._has_begun and (new := self._transcript.add(delta)):
            await _write(send, self._events.add(new))

    async def _begin(self, head: Json, send: Send) -> None:
        if self._events and not self._has_begun:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await _write(send, self._events.begin(head))


async def _write(send: Send, events: Iterator[str]) -> None:
    await send({"type": "http.response.body", "body": "".join(events).encode(), "more_body": True})


def _joined(results: list[Result]) -> Json:
    """The answers to a list of prompts are one completion."""
    for result in results:
        if failure := result.failure:
            raise CallError(failure.status_code or 500, failure.message, failure.code, failure.param)
    bodies = [result.body or {} for result in results]
    if len(bodies) == 1:
        return bodies[0]
    joined: Json = bodies[0] | {"choices": [], "usage": _sum([body["usage"] for body in bodies])}
    for body in bodies:
        first = len(joined["choices"])
        joined["choices"] += [choice | {"index": first + choice["index"]} for choice in body["choices"]]
    if warnings := [warning for body in bodies for warning in body.get("warnings", ())]:
        joined["warnings"] = list(dict.fromkeys(warnings))
    return joined


def _sum(counts: list[Any]) -> Any:
    if isinstance(counts[0], dict):
        return {name: _sum([each[name] for each in counts]) for name in counts[0]}
    return sum(counts)
