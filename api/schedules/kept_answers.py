"""The answers behind a schedule's table. They lie beside it, since Redis's memory is the workers'."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from haloq.api.store.records import pack_result, unpack_result
from haloq.api.wire.errors import HaloqError, NewerFormatError
from haloq.api.wire.results import Result

FORMAT_VERSION = 1
KEEP_SECONDS = 30 * 86400  # after its file or question has gone, in case that comes back

_SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE IF NOT EXISTS answers (
    subject TEXT, mark TEXT, content TEXT, succeeded INTEGER, result BLOB, used_at REAL,
    PRIMARY KEY (subject, mark)
);
"""


class KeptAnswers:
    """By a file's or row's key, the digest of a question, and the digest of the content."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._now = database, time.time()

    def keep(self, key: str, asked: str, content: str, result: Result) -> None:
        values = (json.dumps(key), asked, content, result.body is not None, pack_result(result), self._now)
        self._database.execute("REPLACE INTO answers VALUES (?, ?, ?, ?, ?, ?)", values)

    def answered(self, key: str, content: str) -> set[str]:
        query = "SELECT mark FROM answers WHERE subject = ? AND content = ? AND succeeded"
        return {asked for (asked,) in self._database.execute(query, (json.dumps(key), content))}

    def use(self, key: str, asked: str, content: str) -> Result | None:
        query = "SELECT rowid, result, used_at FROM answers WHERE subject = ? AND mark = ? AND content = ?"
        if not (row := self._database.execute(query, (json.dumps(key), asked, content)).fetchone()):
            return None
        if row[2] < self._now - 86400:
            self._database.execute("UPDATE answers SET used_at = ? WHERE rowid = ?", (self._now, row[0]))
        return unpack_result(row[1])

    def forget_unused(self) -> None:
        self._database.execute("DELETE FROM answers WHERE used_at < ?", (self._now - KEEP_SECONDS,))


@contextmanager
def kept_answers(table: Path) -> Iterator[KeptAnswers]:
    """What the block changes counts only if it ends without an error."""
    path = table.with_name(f".{table.name}.answers")
    try:
        with closing(sqlite3.connect(path)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise NewerFormatError(str(path), version, FORMAT_VERSION)
            if not version:
                database.executescript(_SCHEMA)
            with database:
                yield KeptAnswers(database)
    except sqlite3.Error as error:
        raise HaloqError(
            f"cannot use {path}: {error}. If it is damaged, delete it: all is then asked again"
        ) from None
