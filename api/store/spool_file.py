"""The file that holds those results of one batch that have left Redis."""

import socket
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from haloq.api.wire.errors import HaloqError, NewerFormatError

FORMAT_VERSION = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS results (position INTEGER PRIMARY KEY, result BLOB NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
"""


class SpoolFile:
    """It is made by the first `put`. One thread at a time may use it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open: sqlite3.Connection | None = None

    @property
    def place(self) -> str:
        """For someone on another machine."""
        return ascii(f"{self.path} on {socket.gethostname()}")[1:-1]

    def exists(self) -> bool:
        with suppress(OSError):
            return self.path.stat().st_size > 0
        return False

    def put(self, records: Mapping[int, bytes]) -> None:
        with self._database("kept in", ". None is lost: mend that, and the batch goes on") as database:
            database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", records.items())

    def get(self, position: int) -> bytes | None:
        with self._database("read from") as database:
            row = database.execute("SELECT result FROM results WHERE position = ?", [position]).fetchone()
        return row[0] if row else None

    def drop(self, positions: Iterable[int]) -> None:
        with self._database("deleted from") as database:
            database.executemany("DELETE FROM results WHERE position = ?", ([at] for at in positions))

    def close(self) -> None:
        if self._open:
            self._open.close()
        self._open = None

    def remove(self) -> None:
        self.close()
        with suppress(OSError):
            self.path.unlink()

    def _connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        database = sqlite3.connect(self.path, timeout=60, check_same_thread=False)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise NewerFormatError(str(self.path), version, FORMAT_VERSION)
        if not version:
            database.executescript(_SCHEMA)
        return database

    @contextmanager
    def _database(self, purpose: str, remedy: str = "") -> Iterator[sqlite3.Connection]:
        try:
            self._open = self._open or self._connect()
            with self._open:
                yield self._open
        except (OSError, sqlite3.Error) as error:
            self.close()
            reason = getattr(error, "strerror", error)
            raise HaloqError(
                f"results that outgrow Redis cannot be {purpose} {self.path}: {reason}{remedy}"
            ) from None
