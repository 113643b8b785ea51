"""Turns input files into the lines of their batches, after the request that created them was answered."""

import logging
import queue
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress

from haloq.api.sources.feeding import BatchEndedError
from haloq.api.sources.jsonl import JsonlSource
from haloq.api.sources.submission import submit_items
from haloq.api.store.active import ActiveBatches
from haloq.api.store.batches import Batches
from haloq.api.store.files import Files
from haloq.api.wire.errors import HaloqError, StoreError, StoreFullError
from haloq.api.wire.source import BadLine, Request
from haloq.api.wire.status import Refusal

MAX_REQUESTS = 500_000
_SCAN_SECONDS = 2.0
_log = logging.getLogger(__name__)


class _RefusedError(HaloqError):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class Intake:
    def __init__(self, batches: Batches, files: Files) -> None:
        self._batches = batches
        self._files = files
        self._queue: queue.SimpleQueue[tuple[str, JsonlSource]] = queue.SimpleQueue()
        self._lengths: dict[str, int] = {}  # of the batches that were validating at the last scan
        self._active = ActiveBatches(batches)
        threading.Thread(target=self._run, daemon=True).start()

    def fetch(self, file_id: str, endpoint: str) -> JsonlSource:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        source = JsonlSource(copy, file_id, (endpoint,))
        copy.writelines(self._files.content(self._files.get(file_id)))
        copy.flush()
        return source

    def enqueue(self, batch_id: str, source: JsonlSource) -> None:
        self._queue.put((batch_id, source))

    def _run(self) -> None:
        while True:
            ids = {}
            try:
                try:
                    batch_id, source = self._queue.get(timeout=_SCAN_SECONDS)
                    ids["batch_id"] = batch_id
                    self._take_in(batch_id, source)
                except queue.Empty:
                    self._resume_abandoned()
            except HaloqError as error:  # the batch stays `validating`, so a later scan finds it
                _log.warning("%s", error, extra=ids)
            except OSError as error:
                _log.warning("cannot keep a batch's file in TMPDIR: %s", error.strerror, extra=ids)
            except Exception as error:
                _log.error("taking in a batch failed with %s", type(error).__name__, extra=ids)

    def _resume_abandoned(self) -> None:
        """Those that have stopped growing, because a server or Redis died. Two at one batch do no harm."""
        waiting = [
            batch
            for batch in self._active.look()
            if batch.status == "validating" and "input_file_id" in batch.origin
        ]
        earlier, self._lengths = self._lengths, {batch.id: batch.total for batch in waiting}
        for batch in waiting:
            if earlier.get(batch.id) == batch.total:
                self._take_in(batch.id, None)

    def _take_in(self, batch_id: str, source: JsonlSource | None) -> None:
        try:
            origin = self._batches.status(batch_id).origin
            source = source or self.fetch(origin["input_file_id"], origin["endpoint"])
            with suppress(BatchEndedError):
                submit_items(self._batches, batch_id, _within_limits(source))
        except _RefusedError as error:
            self._batches.refuse(batch_id, error.refusal)
        except StoreFullError as error:
            self._batches.refuse(batch_id, Refusal("storage_full", str(error)))
        except StoreError:
            raise
        except HaloqError as error:
            self._batches.refuse(batch_id, Refusal("invalid_request", str(error)))


def _within_limits(source: JsonlSource) -> Iterator[Request | BadLine]:
    """A bad line fails alone, but a file with no request at all fails its batch."""
    refusal: Refusal | None = Refusal("empty_batch", "the file holds no requests")
    for count, item in enumerate(source, start=1):
        if count > MAX_REQUESTS:
            message = f"a file may hold at most {MAX_REQUESTS:,} requests: split it"
            raise _RefusedError(Refusal("too_many_tasks", message, item.line))
        if isinstance(item, Request):
            refusal = None
        elif count == 1:
            refusal = Refusal(item.error.code, f"no line is a request. The first: {item.error}", item.line)
        yield item
    if refusal:
        raise _RefusedError(refusal)
