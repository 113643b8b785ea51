"""Follows a batch on a shared Redis, through outages too."""

import time
from typing import Self

from haloq.api.client import Client
from haloq.api.errors import StoreError
from haloq.api.status import Batch
from haloq.worker.cli.progress import Progress, say, summary


class Watcher:
    def __init__(self, client: Client, batch_id: str) -> None:
        self._client = client
        self._batch_id = batch_id
        self._progress = Progress()
        self._began = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.__exit__()

    def look(self) -> Batch:
        batch, workers = self._client.status(self._batch_id), self._client.workers()
        for obstacle in batch.obstacles(workers):
            self._progress.note(f"note: {obstacle}", topic=obstacle.partition(":")[0])
        self._progress.show(batch.counts, batch.total, workers, batch.seconds_left)
        return batch

    def pause(self) -> None:
        self._look_later()

    def until_finished(self) -> Batch:
        batch: Batch | None = self.look()
        while not (batch and batch.finished):
            batch = self._look_later()
        return batch

    def summarise(self, batch: Batch) -> None:
        examples = {}
        if commonest := next(iter(batch.counts.errors), None):
            for result in self._client.results(batch.id):
                if result.failure and result.failure.code == commonest and result.error_message:
                    examples[commonest] = result.error_message
                    break
        say(f"{batch.status}: " + "\n".join(summary(batch.counts, batch.total, examples)))

    def _look_later(self) -> Batch | None:
        time.sleep(min(0.1 + (time.monotonic() - self._began) / 20, 1.0))
        try:
            return self.look()
        except StoreError as error:
            self._progress.note(f"warning: {error}. Still waiting")
            return None


def exit_status(batch: Batch) -> int:
    return 0 if batch.status == "completed" and not batch.counts.failed else 1
