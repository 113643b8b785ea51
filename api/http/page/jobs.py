"""The page's jobs. Each is kept beside its uploads as long as its batch is, and outlasts a restart."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from pydantic import ValidationError

from haloq.api.http.errors import CallError
from haloq.api.http.page.feed import Feed
from haloq.api.http.page.feeder import Order
from haloq.api.http.page.job import Job
from haloq.api.http.uploads import Uploads, job_file_name
from haloq.api.store.active import ActiveBatches
from haloq.api.store.batches import Batches
from haloq.api.wire.errors import HaloqError, NotFoundError
from haloq.api.wire.status import Batch

MOST_FEEDS = 4
_TEND_SECONDS = 3.0
_SWEEP_SECONDS = 3600.0
_log = logging.getLogger(__name__)


class Jobs:
    def __init__(self, batches: Batches, uploads: Uploads, keep_seconds: int) -> None:
        self._batches, self._uploads, self._keep_seconds = batches, uploads, keep_seconds
        self._feeds: list[Feed] = []  # those that run, and those that have a problem to tell
        self._lock = threading.Lock()
        self._active = ActiveBatches(batches)
        threading.Thread(target=self._tend, daemon=True).start()

    def start(self, job: Job, earlier_id: str | None = None) -> str:
        """Returns once the job has a batch, which takes over the answers of the earlier one."""
        feed = self._feed(job, earlier_id=earlier_id)
        batch_id = feed.wait_for_batch()
        try:
            with self._uploads.writing(job_file_name(batch_id)) as write:
                write(job.model_dump_json().encode())
        except HaloqError:
            self._batches.delete(batch_id)
            raise
        return batch_id

    def has(self, batch: Batch) -> bool:
        return self._uploads.has_job(batch.id)

    def job_of(self, batch: Batch) -> Job:
        if job := self._load(batch.id):
            return job
        raise NotFoundError("this server does not have the files and questions of that batch")

    def feed_of(self, batch_id: str) -> Feed | None:
        return next((feed for feed in self._feeds if feed.batch_id == batch_id), None)

    def resume(self, batch: Batch) -> None:
        feed = self.feed_of(batch.id)
        if not (feed and feed.is_running):
            self._feed(self.job_of(batch), batch.id)

    def forget(self, batch: Batch) -> None:
        """Removes its files too, unless another batch has them."""
        if job := self._load(batch.id):
            self._uploads.remove([job_file_name(batch.id)])
            used = {file.id for _, other in self._stored() for file in other.files}
            self._uploads.remove({file.id for file in job.files} - used)

    def _feed(self, job: Job, batch_id: str | None = None, earlier_id: str | None = None) -> Feed:
        order = Order(
            redis_url=self._batches.connection.url,
            folder=self._uploads.folder,
            keep_seconds=self._keep_seconds,
            spool_folder=self._batches.spool_folder,
            job=job,
            batch_id=batch_id,
            earlier_id=earlier_id,
        )
        with self._lock:
            running = [feed for feed in self._feeds if feed.is_running]
            if len(running) >= MOST_FEEDS:
                message = f"the server is reading the files of {MOST_FEEDS} batches already: wait for one"
                raise CallError(429, message, "rate_limit_exceeded")
            stopped = [feed for feed in self._feeds if feed.problem and not feed.is_running]
            feed = Feed(order)
            self._feeds = [
                feed,
                *running,
                *(each for each in stopped if each.batch_id not in (None, batch_id)),
            ]
        return feed

    def _load(self, batch_id: str) -> Job | None:
        with suppress(OSError, ValidationError):
            return Job.model_validate_json(self._uploads.path(job_file_name(batch_id)).read_bytes())
        return None

    def _stored(self) -> Iterator[tuple[str, Job]]:
        for path in self._uploads.folder.glob(job_file_name("batch_*")):
            if job := self._load(path.stem):
                yield path.stem, job

    def _tend(self) -> None:
        sweep_at = 0.0
        while True:
            time.sleep(_TEND_SECONDS)
            try:
                if self._uploads.folder.is_dir():
                    self._resume_abandoned()
                    if time.monotonic() >= sweep_at:
                        self.sweep()
                        sweep_at = time.monotonic() + _SWEEP_SECONDS
            except HaloqError:
                continue  # Redis is down or all feeders are busy, which the page says
            except Exception as error:
                _log.error("tending the page's jobs failed with %s", type(error).__name__)

    def _resume_abandoned(self) -> None:
        for batch in self._active.look():
            if not batch.sealed and self.has(batch) and not self.feed_of(batch.id):
                self.resume(batch)

    def sweep(self) -> None:
        """Removes the files that no batch has had for a day."""
        used: set[str] = set()
        for batch_id, job in self._stored():
            used.update(file.id for file in job.files)  # not touched, which a reader would take for a change
            with suppress(NotFoundError):
                self._batches.status(batch_id)
                self._uploads.keep(job_file_name(batch_id))
        self._uploads.remove_unused(used)
