"""One attempt at a batch on this machine. It queues only the lines that have no answer yet."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace

from haloq.api.sources.feeding import Feeder, Window
from haloq.api.store.batches import Batches
from haloq.api.store.connection import Connection
from haloq.api.store.parts import PARTS_PREFIX
from haloq.api.store.records import PackedResult, unpack_result
from haloq.api.wire.errors import HaloqError, StoreError
from haloq.api.wire.results import Failure, Result
from haloq.api.wire.source import BadLine, Request, Source
from haloq.api.wire.status import Counts, Worker
from haloq.worker.engine.fingerprint import file_times, file_versions, fingerprint, weight_files
from haloq.worker.files.held import HeldFiles
from haloq.worker.service.local.journal import AttemptRecord, Journal
from haloq.worker.service.local.local_worker import LocalWorker
from haloq.worker.service.settings import WorkerSettings

POLL_SECONDS = 0.2
_CHECK_SECONDS = 3.0
_MOST_QUEUED_LINES = 8192
_CHANGED = Failure(
    "model_changed", "the model, the build or the back end changed during the run: run it again"
)


@dataclass
class RunState:
    total: int
    tally: Counter[str] = field(default_factory=Counter)  # of all finished lines, the reused ones too
    reused: int = 0
    is_outdated: bool = False  # the interrupted attempt left answers, but under another fingerprint
    computed: int = 0  # lines that the worker finished in this attempt
    examples: dict[str, str] = field(default_factory=dict)  # the first message of each error code
    worker: Worker | None = None

    @property
    def counts(self) -> Counts:
        return Counts.of_tally(self.tally)


class Attempt:
    def __init__(
        self,
        settings: WorkerSettings,
        journal: Journal,
        worker: LocalWorker,
        state: RunState,
        write: Callable[[Result], None],
        show: Callable[[RunState], None],
    ) -> None:
        self._settings, self._journal, self._worker = settings, journal, worker
        self._state, self._write, self._show = state, write, show
        self._batches = Batches(Connection(settings.redis_url))
        self._check_at = time.monotonic() + _CHECK_SECONDS
        self._held = HeldFiles(weight_files(settings.engine))
        self._file_times, self._file_versions = file_times(settings.engine), file_versions(settings.engine)
        self._record = self._begin()
        # The embedded Redis announces changes to this set, which a batch leaves when it ends.
        with self._batches.connection.commands() as redis:
            self._endings = redis.pubsub()
            self._endings.subscribe("__keyspace@0__:haloq:active")

    def complete(self, source: Source) -> None:
        engine, record = self._settings.engine, self._record
        window = Window(
            self._wait, self._settings.held_bytes, _MOST_QUEUED_LINES, take_results=self._take_results
        )
        feeder = Feeder(self._batches, record.batch_id, window, any_worker=True)
        # All that decides an answer, other than the request. Threads, caches and batch sizes change no bit.
        setup = repr((record.fingerprint, self._file_versions, engine.context, self._settings.names))
        lines = 0
        for item in source:
            self._take(item, setup, feeder)
            lines += 1
        self._state.total = lines
        self._journal.commit()
        feeder.seal()
        while self._state.computed < feeder.position:
            self._wait()
        self._write_what_is_ready()
        self._journal.end()

    def _begin(self) -> AttemptRecord:
        if earlier := self._journal.unfinished_attempt():
            self._collect(earlier)  # what it left in Redis
            with self._batches.connection.commands() as redis:
                for key in redis.scan_iter(count=1000):
                    if not key.startswith(PARTS_PREFIX.encode()):
                        redis.delete(key)
            self._worker.keep_running()  # it loads while the input is read
        submitted_at = earlier.submitted_at if earlier else time.time()
        batch_id = self._batches.create(submitted_at=submitted_at)
        record = AttemptRecord(
            batch_id, submitted_at, self._worker.fingerprint() or fingerprint(self._settings.engine)
        )
        if earlier and earlier.fingerprint != record.fingerprint:
            self._state.is_outdated = self._journal.has_answers()
        self._journal.begin(record)
        return record

    def _take(self, item: Request | BadLine, setup: str, feeder: Feeder) -> None:
        if isinstance(item, BadLine):
            self._journal.add_failed(result := Result.of_bad_line(item))
            self._state.tally.update(result.tally())
            return
        key = hashlib.sha256((setup + item.digest).encode()).digest()
        if known := self._journal.add_request(key, item, feeder.position):
            self._state.tally.update(known.tally())
            self._state.reused += 1
        else:
            self._worker.keep_running()
            feeder.add(item)

    def _wait(self) -> None:
        self._journal.commit()
        with self._batches.connection.commands():
            has_news = self._endings.get_message(timeout=POLL_SECONDS) or time.monotonic() > self._check_at
        if not ((self._worker.has_stored_results() or has_news) and self._take_results()):
            self._worker.keep_running()
            self._require_store()
        self._write_what_is_ready()

    def _require_store(self) -> None:
        """A worker waits for a Redis that takes no writes, and nobody else would mend this one."""
        if time.monotonic() < self._check_at:
            return
        self._check_at = time.monotonic() + _CHECK_SECONDS
        with closing(Connection(self._settings.redis_url)) as fresh:  # its socket may be gone
            problem = Batches(fresh).status(self._record.batch_id).store_problem
        if problem and "is full" not in problem:
            raise StoreError(problem)

    def _take_results(self) -> int:
        tally = self._collect(self._record)
        self._state.tally.update(tally)
        self._state.computed += (count := tally["succeeded"] + tally["failed"])
        if tally[f"error:{_CHANGED.code}"]:
            raise HaloqError(_CHANGED.message)
        return count

    def _collect(self, record: AttemptRecord) -> Counter[str]:
        tally: Counter[str] = Counter()
        while records := self._batches.peek_results(record.batch_id):
            # A fingerprint only samples the weights. A file that was deleted is still open, and whole.
            times = file_times(self._settings.engine)
            is_rewritten = len(times) == len(self._file_times) and times != self._file_times
            expected = None if is_rewritten or self._held.changed() else record.fingerprint
            results = {position: _credited(stored, expected) for position, stored in records.items()}
            for result in results.values():
                tally.update(result.tally())
            self._journal.store(results)
            self._batches.discard(record.batch_id, list(results))
        return tally

    def _write_what_is_ready(self) -> None:
        for result in self._journal.next_in_order():
            self._write(result)
            if result.failure and result.error_message:
                self._state.examples.setdefault(result.failure.code, result.error_message)
        self._state.worker = self._worker.record
        self._show(self._state)


def _credited(stored: bytes, fingerprint: str | None) -> Result:
    result = unpack_result(stored)
    if result.body and result.body["system_fingerprint"] != fingerprint:
        return replace(result, body=None, failure=_CHANGED)
    return PackedResult.around(result, stored)
