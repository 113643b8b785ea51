"""Moves the results of a batch that outgrows Redis to the disk of the one who is to hand them out."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from haloq.api.store.batches import KEEP_SECONDS, Batches
from haloq.api.store.connection import SUBMISSION_SHARE
from haloq.api.store.spool_file import SpoolFile
from haloq.api.wire.errors import NotFoundError
from haloq.api.wire.results import Result

# Results that others may want to read stay in Redis for as long as they can.
LAST_SHARE = 0.8


class Spool:
    """A batch that fits in Redis stays there whole, and no file is made for it."""

    def __init__(self, batches: Batches, batch_id: str, path: Path, share: float = SUBMISSION_SHARE) -> None:
        """Results begin to move when `share` of Redis is used."""
        self._batches, self._batch_id, self._share = batches, batch_id, share
        self._file = SpoolFile(path)

    def relieve(self) -> None:
        """Call this often. Once Redis has been short of room, every result leaves it."""
        if self._file.exists() or self._batches.connection.is_fuller_than(self._share):
            self.take()

    def take(self) -> int:
        """Moves the results so far, and says how many. Each is on disk before Redis lets go of it."""
        moved = 0
        while records := self._batches.peek_results(self._batch_id):
            self._file.put(records)
            self._batches.discard(self._batch_id, list(records), moved_to=self._file.place)
            moved += len(records)
        return moved

    def results(self) -> Iterator[Result]:
        """As `Batches.results`, from both places."""
        return self._batches.results(self._batch_id, spool_path=self._file.path)

    def close(self) -> None:
        self._file.close()

    def remove(self) -> None:
        self._file.remove()


def remove_old_spools(batches: Batches) -> None:
    """Not at once when their batch is gone, since that may belong to another Redis."""
    with suppress(OSError):
        for path in batches.spool_folder.glob("batch_*.sqlite") if batches.spool_folder else ():
            if path.stat().st_mtime < time.time() - KEEP_SECONDS:
                try:
                    batches.status(path.stem)
                except NotFoundError:
                    path.unlink()
