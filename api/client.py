"""Batches on a shared Redis, from Python."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from haloq.api.sources.jsonl import JsonlSource
from haloq.api.store import pauses
from haloq.api.store.batches import KEEP_SECONDS, Batches
from haloq.api.store.connection import Connection
from haloq.api.store.leases import live_workers
from haloq.api.store.oversize import give_up_on_oversize
from haloq.api.store.wakeups import wake_workers
from haloq.api.wire.errors import HaloqError, StoreError
from haloq.api.wire.results import Result
from haloq.api.wire.status import Batch, Worker

_QUIET_SECONDS = 5.0
_log = logging.getLogger(__name__)


class Client:
    """Every method raises `HaloqError`, or one of its kinds, with a message for the user."""

    def __init__(self, redis_url: str) -> None:
        self._store = Batches(Connection(redis_url))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._store.connection.close()

    def submit(
        self,
        requests: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
        *,
        key: str | None = None,
        priority: int = 0,
        keep_seconds: float = KEEP_SECONDS,
        metadata: Mapping[str, str] | None = None,
        label: str | None = None,
    ) -> Batch:
        """Takes a JSONL file, or its lines as dictionaries.

        There is one batch for a `key`: submitting again completes it if need be, and returns it.
        """
        from haloq.api.sources.submission import create_batch, feed_batch  # pydantic is slow to load

        if isinstance(requests, str | os.PathLike):
            source, name = JsonlSource.from_path(Path(requests)), str(Path(requests).resolve())
        else:
            source, name = JsonlSource.from_requests(requests), "Python"
        batch = create_batch(
            self._store,
            source,
            key,
            priority=priority,
            keep_seconds=keep_seconds,
            metadata=metadata,
            label=label,
            source_name=name,
        )
        feed_batch(self._store, batch.id, source)
        return self.status(batch.id)

    def status(self, batch_id: str) -> Batch:
        return self._store.status(batch_id)

    def wait(self, batch_id: str, timeout_seconds: float | None = None) -> Batch:
        """Returns the finished batch, or raises `TimeoutError`. It outlasts an outage of Redis.

        What holds the batch up is logged as a warning, and the error names it too.
        """
        began, told = time.monotonic(), False
        batch, reasons = self.status(batch_id), list[str]()
        while not batch.finished:
            waited_seconds = time.monotonic() - began
            if timeout_seconds is not None and waited_seconds >= timeout_seconds:
                raise TimeoutError(
                    ". ".join([f"{batch_id} has {batch.unfinished:,} unfinished requests", *reasons])
                )
            time.sleep(min(0.05 + waited_seconds / 20, 2.0))
            try:
                batch = self.status(batch_id)
                reasons = batch.notes(self.workers())
                give_up_on_oversize(self._store, batch)
            except StoreError as error:
                reasons = [str(error)]
            if waited_seconds > _QUIET_SECONDS:
                if reasons and not told:
                    _log.warning("%s: %s", batch_id, ". ".join(reasons))
                told = bool(reasons)
        return batch

    def results(self, batch_id: str) -> Iterator[Result]:
        """In input order. While the batch runs, only those that it has so far.

        If any is missing, such as by a delete meanwhile, it raises instead of ending.
        """
        return self._store.results(batch_id, in_full=True)

    def cancel(self, batch_id: str) -> Batch:
        """Finished results are kept."""
        self._store.stop(batch_id, "cancelled")
        return self.status(batch_id)

    def retry(self, batch_id: str, *, max_tokens: int | None = None) -> int:
        """Runs the failed and unfinished requests again, in the same batch, and returns their number.

        With `max_tokens` they get that limit, and answers that were cut off run again too.
        """
        if max_tokens is not None and max_tokens < 1:
            raise HaloqError(f"max_tokens must be at least 1, not {max_tokens}")
        requeued = self._store.retry(batch_id, max_tokens)
        wake_workers(self._store.connection, batch_id)
        return requeued

    def find(self, key: str) -> Batch | None:
        """The batch that was submitted with this key, if it is still kept."""
        batch_id = self._store.find(key)
        return self.status(batch_id) if batch_id else None

    def delete(self, batch_id: str) -> None:
        """Removes the batch with its results."""
        self._store.delete(self.status(batch_id).id)

    def batches(self) -> Iterator[Batch]:
        """The newest first."""
        return self._store.newest_first()

    def workers(self) -> list[Worker]:
        return live_workers(self._store.connection)

    def pause(self, worker: str | None = None, *, seconds: float | None = None) -> None:
        """Takes a worker's id or host, or else all. Its state is `paused` once its memory is free."""
        pauses.pause(self._store.connection, worker, seconds)

    def resume(self, worker: str | None = None) -> None:
        pauses.resume(self._store.connection, worker)
