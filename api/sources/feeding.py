"""Moves the items of a source into a batch, in chunks, and no faster than Redis has room."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from haloq.api.store.batches import Batches, Line
from haloq.api.store.connection import SUBMISSION_SHARE
from haloq.api.store.records import PackedRequest, pack_result
from haloq.api.store.routes import Router
from haloq.api.store.wakeups import wake_workers
from haloq.api.wire.errors import HaloqError, StoreFullError
from haloq.api.wire.results import Failure, Result
from haloq.api.wire.source import Request

_CHUNK_LINES = 500
_CHUNK_BYTES = 2**20
_SLOW_SOURCE_SECONDS = 2.0
_EMPTY_REDIS_BYTES = 2 * 2**20
_LINE_OVERHEAD_BYTES = 400  # Redis's own, for the entries of one line
_CHUNKS_IN_REDIS = 32  # at least, so that a small one has room for a chunk beside its own needs
# Redis counts its clients' buffers as used, and takes a moment to give back those of a large call.
_BUFFER_SECONDS = 4.0

_T = TypeVar("_T")


class BatchEndedError(HaloqError):
    """The batch was cancelled, or expired, while it was being fed."""


@dataclass(frozen=True)
class Window:
    """How much unfinished work may be in Redis at once. While it is full, `pause` is called."""

    pause: Callable[[], None]
    size_bytes: int = 256 * 2**20
    lines: int = 100_000
    note: Callable[[str], None] = lambda reason: None  # hears why it waits, if that is not the window
    take_results: Callable[[], int] | None = None  # moves the batch's results out of Redis, and counts them


class Feeder:
    """Give it the batch's items from the first on. It skips those that an earlier attempt stored."""

    def __init__(
        self, batches: Batches, batch_id: str, window: Window | None = None, any_worker: bool = False
    ) -> None:
        self._batches = batches
        self._batch_id = batch_id
        self._window = window
        self._router = Router(any_worker)
        self._stored = batches.status(batch_id).total
        self.position = 0  # of the next item
        self._start_at = time.monotonic() + _SLOW_SOURCE_SECONDS
        self._chunk: list[Line] = []
        self._chunk_payloads: dict[str, bytes] = {}
        self._chunk_bytes = 0
        _, limit_bytes = batches.connection.memory_bytes()
        self._most_chunk_bytes = min(_CHUNK_BYTES, limit_bytes // _CHUNKS_IN_REDIS or _CHUNK_BYTES)
        self._stuck_at: float | None = None  # since when Redis has had no room, and no way to get any
        self._unfinished: deque[tuple[int, int]] = deque()  # the end position and the size of each chunk

    def add(self, item: Request | Result) -> None:
        """A result stands for a line that need not run."""
        # Routing has a memory, so it sees the skipped requests too.
        route = self._router.route(item, self.position) if isinstance(item, Request) else {}
        self.position += 1
        if self.position <= self._stored:
            return
        packed = item if isinstance(item, Result) else self._packed(item)
        if isinstance(packed, Result):
            line = Line(pack_result(packed), {}, tally=packed.tally())
        else:
            self._chunk_bytes += sum(
                len(v) for k, v in packed.payloads.items() if k not in self._chunk_payloads
            )
            payloads = {k: self._chunk_payloads.setdefault(k, v) for k, v in packed.payloads.items()}
            line = Line(packed.record, payloads, route | ({"payloads": list(payloads)} if payloads else {}))
        self._chunk.append(line)
        self._chunk_bytes += len(line.record) + _LINE_OVERHEAD_BYTES
        if len(self._chunk) >= _CHUNK_LINES or self._chunk_bytes >= self._most_chunk_bytes:
            self._flush()
        if self._window and time.monotonic() >= self._start_at:  # workers need not wait for a slow source
            self._flush()
            self._start(seal=False)

    def seal(self) -> None:
        """The batch has all its lines."""
        self._flush()
        self._start(seal=True)

    def _packed(self, request: Request) -> PackedRequest | Result:
        """A request that even an empty Redis has no room for fails alone."""
        packed = PackedRequest.of(request)
        size_bytes = len(packed.record) + sum(map(len, packed.payloads.values()))
        if size_bytes < _CHUNK_BYTES:
            return packed
        _, limit_bytes = self._batches.connection.memory_bytes()
        if (
            not limit_bytes
            or size_bytes + _CHUNK_BYTES + _EMPTY_REDIS_BYTES <= SUBMISSION_SHARE * limit_bytes
        ):
            return packed
        message = (
            f"the request takes {size_bytes / 2**20:,.0f} MiB, too much for a Redis of "
            f"{limit_bytes / 2**20:,.0f} MiB: split the file, or raise maxmemory"
        )
        return Result.of(request, failure=Failure("request_too_large", message))

    def _flush(self) -> None:
        if not self._chunk:
            return
        if self._window is None:
            self._batches.connection.require_room(self._chunk_bytes)
        elif not self._has_room(self._window):
            self._start(seal=False)
            while not self._has_room(self._window):
                self._window.pause()
        first = self.position - len(self._chunk)
        if not self._write(lambda: self._batches.append(self._batch_id, first, self._chunk)):
            raise BatchEndedError(f"{self._batch_id} was ended before it had all its lines")
        if self._window:
            self._unfinished.append((self.position, self._chunk_bytes))
        self._chunk, self._chunk_payloads, self._chunk_bytes, self._stuck_at = [], {}, 0, None

    def _has_room(self, window: Window) -> bool:
        batch = self._batches.status(self._batch_id)
        if batch.finished:
            return True  # appending will say so
        # Requests finish roughly in order, which is exact enough here.
        while self._unfinished and self._unfinished[0][0] <= batch.counts.done:
            self._unfinished.popleft()
        try:
            self._batches.connection.require_room(self._chunk_bytes)
        except StoreFullError as error:
            self._seek_room(window, error)
            return False
        queued_bytes = sum(size for _, size in self._unfinished)
        return queued_bytes < window.size_bytes and batch.unfinished < window.lines

    def _write(self, step: Callable[[], _T]) -> _T:
        """Results may fill Redis at any moment."""
        while True:
            try:
                return step()
            except StoreFullError as error:
                if self._window is None:
                    raise
                self._seek_room(self._window, error)
                self._window.pause()

    def _seek_room(self, window: Window, error: StoreFullError) -> None:
        """Raises if waiting will bring none."""
        batches = chain([self._batches.status(self._batch_id)], self._batches.active())
        busy = next((batch.id for batch in batches if batch.running or batch.queues), None)
        if busy and busy != self._batch_id:
            window.note(f"Redis has no room for more lines until {busy} has gone on, or is deleted")
        # Finishing a request frees it, unless it is kept for a retry. New lines matter more than that.
        freed = self._batches.free_finished(self._batch_id)
        # Results leave only when the batch's own work will make no more room.
        moved = not freed and busy != self._batch_id and window.take_results and window.take_results()
        if freed or moved or busy:
            self._stuck_at = None
            return
        self._stuck_at = self._stuck_at or time.monotonic()
        if time.monotonic() - self._stuck_at < _BUFFER_SECONDS:
            return
        raise StoreFullError(
            f"Redis at {self._batches.connection.address} has no room for more lines, and no work is "
            "under way that would free any: `haloq delete` old batches, or raise maxmemory"
        ) from error

    def _start(self, seal: bool) -> None:
        self._write(lambda: self._batches.start(self._batch_id, seal=seal))
        wake_workers(self._batches.connection, self._batch_id)
        self._start_at = time.monotonic() + _SLOW_SOURCE_SECONDS
