"""A run's memory on disk. Results move here from Redis, so that its memory does not grow with the input."""

import json
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from haloq.api.store.records import pack_result, unpack_result
from haloq.api.wire.errors import NewerFormatError
from haloq.api.wire.results import Result
from haloq.api.wire.source import Request

FORMAT_VERSION = 1
KEEP_SECONDS = 30 * 86400
_FILE_NAME = "journal.sqlite"

_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA user_version = {FORMAT_VERSION};
-- A key is a digest of all that decides an answer: the request, the model, the build and the settings.
CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, result BLOB NOT NULL, used_at REAL NOT NULL);
-- The lines of the latest attempt in input order, and the place in its batch of those that were queued.
CREATE TABLE IF NOT EXISTS lines (
    number INTEGER PRIMARY KEY, names TEXT, key BLOB, position INTEGER UNIQUE, failure BLOB
);
CREATE TABLE IF NOT EXISTS attempt (batch_id TEXT, submitted_at REAL, fingerprint TEXT);
"""


class AttemptRecord(NamedTuple):
    batch_id: str
    submitted_at: float  # of the first attempt, since a prompt may print the date
    fingerprint: str


class Journal:
    """Answers outlast an attempt. Failures do not, so the next one tries those lines again."""

    def __init__(self, folder: Path) -> None:
        self._database = sqlite3.connect(folder / _FILE_NAME)
        self._refuse_newer("main", folder)
        self._database.executescript(_SCHEMA)
        self._handed_out = 0

    def close(self) -> None:
        self._database.commit()
        self._database.close()

    def unfinished_attempt(self) -> AttemptRecord | None:
        row = self._database.execute("SELECT * FROM attempt").fetchone()
        return AttemptRecord(*row) if row else None

    def has_answers(self) -> bool:
        return self._database.execute("SELECT 1 FROM answers LIMIT 1").fetchone() is not None

    def adopt_answers(self, folder: Path) -> None:
        """Those of another run, if there was one."""
        if (folder / _FILE_NAME).exists():
            self._database.execute("ATTACH ? AS other", (os.fsencode(folder / _FILE_NAME),))
            self._refuse_newer("other", folder)
            with self._database:
                self._database.execute("INSERT OR IGNORE INTO answers SELECT * FROM other.answers")
            self._database.execute("DETACH other")

    def begin(self, attempt: AttemptRecord) -> None:
        with self._database:
            self._database.execute("DELETE FROM lines")
            self._database.execute("DELETE FROM attempt")
            self._database.execute("INSERT INTO attempt VALUES (?, ?, ?)", attempt)

    def end(self) -> None:
        with self._database:
            self._database.execute("DELETE FROM lines")
            self._database.execute("DELETE FROM attempt")
            self._database.execute("DELETE FROM answers WHERE used_at < ?", (time.time() - KEEP_SECONDS,))

    def add_failed(self, result: Result) -> None:
        self._database.execute(
            "INSERT INTO lines (names, failure) VALUES (?, ?)", (_names(result), pack_result(result))
        )

    def add_request(self, key: bytes, request: Request, position: int) -> Result | None:
        """Returns the answer if it is known. If not, one is expected at `position` of the batch."""
        known = self._database.execute("SELECT result FROM answers WHERE key = ?", (key,)).fetchone()
        if known:
            self._database.execute("UPDATE answers SET used_at = ? WHERE key = ?", (time.time(), key))
        self._database.execute(
            "INSERT INTO lines (names, key, position) VALUES (?, ?, ?)",
            (_names(request), key, None if known else position),
        )
        return unpack_result(known[0]) if known else None

    def commit(self) -> None:
        self._database.commit()

    def store(self, results: Mapping[int, Result]) -> None:
        """By position in the batch."""
        with self._database:
            for position, result in results.items():
                if result.failure:
                    self._database.execute(
                        "UPDATE lines SET failure = ? WHERE position = ?", (pack_result(result), position)
                    )
                else:
                    self._database.execute(
                        "INSERT OR IGNORE INTO answers SELECT key, ?, ? FROM lines WHERE position = ?",
                        (pack_result(result), time.time(), position),
                    )

    def next_in_order(self) -> Iterator[Result]:
        """The results that follow those already handed out, up to the first line that has none."""
        rows = self._database.execute(
            "SELECT number, names, coalesce(failure, result) FROM lines LEFT JOIN answers USING (key) "
            "WHERE number > ? ORDER BY number",
            (self._handed_out,),
        )
        for number, names, record in rows:
            if record is None:
                break
            self._handed_out = number
            yield replace(unpack_result(record), **json.loads(names))
        rows.close()

    def _refuse_newer(self, database: str, folder: Path) -> None:
        (version,) = self._database.execute(f"PRAGMA {database}.user_version").fetchone()
        if version > FORMAT_VERSION:
            remedy = "upgrade haloq, or add --fresh to start again"
            raise NewerFormatError(f"the run in {folder}", version, FORMAT_VERSION, remedy)


def _names(item: Request | Result) -> str:
    """An answer may come from a line that had another place or name."""
    return json.dumps({"custom_id": item.custom_id, "line": item.line, "label": item.label})
