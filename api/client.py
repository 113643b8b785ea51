"""Batches on a shared Redis, from Python."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from haloq.api.errors import HaloqError, StoreError, StoreFullError
from haloq.api.feeding import Window
from haloq.api.results import Result
from haloq.api.sources.jsonl import JsonlSource
from haloq.api.sources.recipe import layout_of
from haloq.api.sources.source import Request, Source
from haloq.api.status import Batch, Worker
from haloq.api.store.batches import KEEP_SECONDS, Batches
from haloq.api.store.connection import Connection
from haloq.api.store.leases import live_workers
from haloq.api.wakeups import wake_workers

Requests = str | os.PathLike[str] | Source | Iterable[Mapping[str, Any]]


class Client:
    """Every method raises `HaloqError`, or one of its kinds, with a message for the user."""

    def __init__(self, redis_url: str) -> None:
        self.store = Batches(Connection(redis_url))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.store.connection.close()

    def submit(
        self,
        requests: Requests,
        *,
        key: str | None = None,
        priority: int = 0,
        keep_seconds: float = KEEP_SECONDS,
        metadata: Mapping[str, str] | None = None,
    ) -> Batch:
        """Takes a JSONL file, or its lines as dictionaries.

        There is one batch for a `key`: submitting again completes it if need be, and returns it.
        """
        source = _as_source(requests)
        batch = self.create(source, key=key, priority=priority, keep_seconds=keep_seconds, metadata=metadata)
        self.feed(batch.id, source)
        return self.status(batch.id)

    def create(self, source: Source, *, key: str | None = None, **options: Any) -> Batch:
        """The first half of `submit`, with its options: the batch for a source, as yet without its lines."""
        identity = source.identity()
        origin = {"source": identity, "layout": asdict(layout_of(source))}
        batch = self.status(self.store.create(key, origin=origin, **options))
        if batch.origin.get("source") != identity:
            raise HaloqError(f"the key {key!r} belongs to {batch.id}, which has other requests")
        return batch

    def feed(
        self,
        batch_id: str,
        source: Source,
        window: Window | None = None,
        known: Callable[[Request], Result | None] | None = None,
    ) -> None:
        """The second half. With a window, the source may be larger than Redis, and outages are waited out."""
        from haloq.api.submission import submit_items  # pydantic is slow to import, and only this needs it

        while True:
            try:
                batch = self.status(batch_id)
                if not (batch.sealed or batch.finished):
                    submit_items(self.store, batch_id, source, window, known)
                return
            except HaloqError as error:
                if not isinstance(error, StoreError) or isinstance(error, StoreFullError):
                    if self.status(batch_id).status == "validating":
                        self.store.delete(batch_id)  # refused as a whole, so it must not keep its room
                    raise
                if window is None:
                    raise
            window.pause()

    def status(self, batch_id: str) -> Batch:
        return self.store.status(batch_id)

    def wait(self, batch_id: str, timeout_seconds: float | None = None) -> Batch:
        """Returns the finished batch, or raises `TimeoutError`. It outlasts an outage of Redis."""
        began = time.monotonic()
        batch = self.status(batch_id)
        while not batch.finished:
            waited_seconds = time.monotonic() - began
            if timeout_seconds is not None and waited_seconds >= timeout_seconds:
                raise TimeoutError(f"{batch_id} has {batch.unfinished:,} unfinished requests")
            time.sleep(min(0.05 + waited_seconds / 20, 2.0))
            try:
                batch = self.status(batch_id)
            except StoreError:
                continue
        return batch

    def results(self, batch_id: str) -> Iterator[Result]:
        """In input order. While the batch runs, only those that it has so far."""
        return self.store.results(batch_id)

    def cancel(self, batch_id: str) -> Batch:
        """Finished results are kept."""
        self.store.stop(batch_id, "cancelled")
        return self.status(batch_id)

    def retry(self, batch_id: str, max_tokens: int | None = None) -> int:
        """Runs the failed and unfinished requests again, in the same batch, and returns their number.

        With `max_tokens` they get that limit, and answers that were cut off run again too.
        """
        if max_tokens is not None and max_tokens < 1:
            raise HaloqError(f"max_tokens must be at least 1, not {max_tokens}")
        requeued = self.store.retry(batch_id, max_tokens)
        wake_workers(self.store.connection, batch_id)
        return requeued

    def delete(self, batch_id: str) -> None:
        """Removes the batch with its results."""
        self.store.delete(self.status(batch_id).id)

    def batches(self) -> Iterator[Batch]:
        """The newest first."""
        return self.store.newest_first()

    def workers(self) -> list[Worker]:
        return live_workers(self.store.connection)


def _as_source(requests: Requests) -> Source:
    if isinstance(requests, str | os.PathLike):
        return JsonlSource.from_path(Path(requests))
    return requests if isinstance(requests, Source) else JsonlSource.from_requests(requests)
