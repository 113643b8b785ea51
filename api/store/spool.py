"""Keeps on disk the results of a batch that outgrows Redis, for the one who waits to write them out."""

import socket
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from haloq.api.store.batches import Batches
from haloq.api.store.connection import SUBMISSION_SHARE
from haloq.api.wire.errors import HaloqError, NewerFormatError
from haloq.api.wire.results import Result

FORMAT_VERSION = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS results (position INTEGER PRIMARY KEY, result BLOB NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
"""


class Spool:
    """A batch that fits in Redis stays there whole, and no file is made for it."""

    def __init__(self, batches: Batches, batch_id: str, path: Path) -> None:
        self._batches, self._batch_id, self._path = batches, batch_id, path
        self._open: sqlite3.Connection | None = None

    def relieve(self) -> None:
        """Call this often. Once Redis has been short of room, every result leaves it."""
        used_bytes, limit_bytes = self._batches.connection.memory_bytes()
        if 0 < SUBMISSION_SHARE * limit_bytes < used_bytes or self._exists():
            self.take()

    def take(self) -> int:
        """Moves the results so far, and says how many. Each is on disk before Redis lets go of it."""
        place, moved = f"{self._path} on {socket.gethostname()}", 0
        while records := self._batches.peek_results(self._batch_id):
            with self._database() as database, database:
                database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", records.items())
            self._batches.discard(self._batch_id, list(records), moved_to=ascii(place)[1:-1])
            moved += len(records)
        return moved

    def results(self) -> Iterator[Result]:
        """As `Batches.results`, from both places."""
        return self._batches.results(self._batch_id, elsewhere=self._kept)

    def close(self) -> None:
        if self._open:
            self._open.close()
        self._open = None

    def remove(self) -> None:
        self.close()
        with suppress(OSError):
            self._path.unlink()

    def _exists(self) -> bool:
        with suppress(OSError):
            return self._path.stat().st_size > 0
        return False

    def _kept(self, position: int) -> bytes | None:
        if not self._exists():
            return None
        with self._database() as database:
            row = database.execute("SELECT result FROM results WHERE position = ?", [position]).fetchone()
        return row[0] if row else None

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        database = sqlite3.connect(self._path, timeout=60)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise NewerFormatError(str(self._path), version, FORMAT_VERSION)
        if not version:
            database.executescript(_SCHEMA)
        return database

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            self._open = self._open or self._connect()
            yield self._open
        except (OSError, sqlite3.Error) as error:
            self.close()
            reason = getattr(error, "strerror", error)
            raise HaloqError(
                f"the results of {self._batch_id} outgrow Redis, and cannot be kept in {self._path}: "
                f"{reason}. None is lost: mend that, and the batch goes on"
            ) from None
