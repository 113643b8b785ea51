"""Does for the server's batches what a waiting `submit` does for its own, so that each of them ends."""

import logging
import threading
import time
from contextlib import closing, suppress

from haloq.api.http.uploads import Uploads
from haloq.api.store.active import ActiveBatches
from haloq.api.store.batches import Batches
from haloq.api.store.oversize import give_up_on_oversize
from haloq.api.store.spool import LAST_SHARE, Spool, remove_old_spools
from haloq.api.store.spool_file import SpoolFile
from haloq.api.wire.errors import HaloqError, NotFoundError, StoreError
from haloq.api.wire.status import Batch

_LOOK_SECONDS = 1.0
_SWEEP_SECONDS = 3600.0
_log = logging.getLogger(__name__)


class Keeper:
    def __init__(self, batches: Batches, uploads: Uploads) -> None:
        self._batches, self._uploads, self._active = batches, uploads, ActiveBatches(batches)
        self._problems: dict[str, str] = {}  # by batch, so that each is logged once
        self._sweep_at = 0.0

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def look(self) -> None:
        is_short, problems = self._batches.connection.is_fuller_than(LAST_SHARE), {}
        for batch in self._active.look():
            try:
                with suppress(NotFoundError):
                    self._tend(batch, is_short)
            except StoreError:
                continue  # `status` says so, and moving another batch's results may mend it
            except HaloqError as error:
                problems[batch.id] = str(error)
                if self._problems.get(batch.id) != str(error):
                    _log.warning("%s", error, extra={"batch_id": batch.id})
        self._problems = problems
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS
            remove_old_spools(self._batches)

    def _tend(self, batch: Batch, is_short: bool) -> None:
        if not (
            "input_file_id" in batch.origin or ("page" in batch.origin and self._uploads.has_job(batch.id))
        ):
            return
        if batch.counts.done and (is_short or batch.moved_to):
            take_results(self._batches, batch.id)
        give_up_on_oversize(self._batches, batch)

    def _run(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            try:
                self.look()
            except HaloqError:
                continue  # Redis is down, which every request is told
            except Exception as error:
                _log.error("tending the batches failed with %s", type(error).__name__)


def take_results(batches: Batches, batch_id: str) -> int:
    """Of several servers, only the first that needs to, so that one disk has all that left Redis."""
    path = batches.spool_path(batch_id)
    if path is None:
        return 0
    # A container may have a new name, and the same disk.
    file = SpoolFile(path)
    if not (file.exists() or batches.claim_results(batch_id, file.place)):
        return 0
    with closing(Spool(batches, batch_id, path)) as spool:
        return spool.take()
