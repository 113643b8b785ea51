"""Follows a batch on a shared Redis, through outages too."""

import math
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from haloq.api.store.batches import Batches
from haloq.api.store.leases import live_workers
from haloq.api.store.oversize import give_up_on_oversize
from haloq.api.store.spool import Spool
from haloq.api.wire.errors import IncompleteError, StoreError
from haloq.api.wire.status import Batch
from haloq.worker.cli.progress import Progress, summary
from haloq.worker.cli.terminal import say

_FORGET_SECONDS = 300.0


class Watcher:
    def __init__(
        self, batches: Batches, batch_id: str, feeds_it: bool = False, spool: Spool | None = None
    ) -> None:
        self._batches = batches
        self._batch_id = batch_id
        self._progress = Progress()
        self._feeds_it, self._spool = feeds_it, spool
        self._began = time.monotonic()
        self._said_at: dict[str, float] = {}  # when each reason last held

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.__exit__()

    def look(self) -> Batch:
        if self._spool:
            self._spool.relieve()
        batch, workers = self._batches.status(self._batch_id), live_workers(self._batches.connection)
        if self._spool:  # only a command that waits has one
            give_up_on_oversize(self._batches, batch)
        for note in batch.notes(workers, self._feeds_it):
            self.note(note)
        self._progress.show(batch.counts, batch.total, workers, batch.seconds_left, batch.prefill)
        return batch

    def note(self, reason: str) -> None:
        """It is said once while it holds, whatever its numbers, and again if it comes back."""
        now, topic = time.monotonic(), re.sub(r"[\d,]+", "", reason)
        if now - self._said_at.get(topic, -math.inf) > _FORGET_SECONDS:
            self._progress.note(f"note: {reason}", topic=f"{topic} {now}")
        self._said_at[topic] = now

    def pause(self) -> None:
        self._look_later()

    def until_finished(self, if_unsealed: Callable[[], None] | None = None) -> Batch:
        """A Redis that is killed can lose its last writes, and with them the end of a submission."""
        batch: Batch | None = self.look()
        while not (batch and batch.finished):
            if batch and not batch.sealed and if_unsealed:
                if_unsealed()
            batch = self._look_later()
        return batch

    def summarise(self, batch: Batch) -> None:
        examples = {}
        if commonest := next(iter(batch.counts.errors), None):
            with suppress(IncompleteError):  # an example is not needed
                for result in self._spool.results() if self._spool else self._batches.results(batch.id):
                    if result.failure and result.failure.code == commonest and result.error_message:
                        examples[commonest] = result.error_message
                        break
        say(f"{batch.status}: " + "\n".join(summary(batch.counts, batch.total, examples)))

    def _look_later(self) -> Batch | None:
        time.sleep(min(0.1 + (time.monotonic() - self._began) / 20, 1.0))
        try:
            return self.look()
        except StoreError as error:
            self.note(f"{error}. Still waiting")
            return None
