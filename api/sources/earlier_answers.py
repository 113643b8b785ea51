"""Lets a submission take over the answers of its source's latest batch, so that only what changed is asked.

Where each request stands in that batch is kept on the submitter's disk, so neither Redis nor memory grows.
"""

import hashlib
import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from haloq.api.store.batches import KEEP_SECONDS, Batches
from haloq.api.store.leases import live_workers
from haloq.api.wire.errors import HaloqError, NotFoundError
from haloq.api.wire.results import Result
from haloq.api.wire.source import BadLine, Request, Source, SourceSize
from haloq.api.wire.status import Batch

_SCHEMA = """
CREATE TABLE batch (id TEXT);
CREATE TABLE requests (digest BLOB PRIMARY KEY, position INTEGER) WITHOUT ROWID;
"""
_READ_AHEAD = 64
_log = logging.getLogger(__name__)


def index_path(folder: Path, batches: Batches, source_name: str) -> Path:
    """Also removes the indexes of sources that have long not been submitted."""
    with suppress(OSError):
        for path in folder.glob("*.sqlite"):
            if path.stat().st_mtime < time.time() - KEEP_SECONDS:
                path.unlink()
    name = f"{batches.connection.address} {source_name}".encode(errors="surrogatepass")
    return folder / f"{hashlib.sha256(name).hexdigest()[:32]}.sqlite"


class IndexedSource:
    """A source that replaces the index at `path` once it has been read to its end."""

    def __init__(self, source: Source, batch_id: str, path: Path) -> None:
        self._source, self._batch_id, self._path = source, batch_id, path

    def __iter__(self) -> Iterator[Request | BadLine]:
        with closing(sqlite3.connect("")) as index:
            index.executescript(_SCHEMA)
            for position, item in enumerate(self._source):
                if isinstance(item, Request):
                    _add(index, item, position)
                yield item
            self._keep(index)

    def measure(self) -> SourceSize:
        return self._source.measure()

    def identity(self) -> str:
        return self._source.identity()

    def _keep(self, index: sqlite3.Connection) -> None:
        try:
            with index:
                index.execute("INSERT INTO batch VALUES (?)", [self._batch_id])
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            with closing(sqlite3.connect(self._path)) as file:
                index.backup(file)
        except (OSError, sqlite3.Error) as error:
            _log.warning("cannot write %s, so a later submit will reuse no answer: %s", self._path, error)


class EarlierAnswers:
    """Has none of a model or build that the running workers lack, or if `batch` merely repeats the latest."""

    def __init__(self, batches: Batches, batch: Batch, path: Path) -> None:
        self._batches = batches
        self._running = {worker.fingerprint for worker in live_workers(batches.connection)}
        self._page: dict[int, Result | None] = {}
        self.batch: Batch | None = None
        self.reused = 0
        with suppress(sqlite3.Error, NotFoundError):  # it is only a cache
            self._index = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
            for (batch_id,) in self._index.execute("SELECT id FROM batch").fetchall():
                if (earlier := batches.status(batch_id)).origin["source"] != batch.origin["source"]:
                    self.batch = earlier

    def answer(self, request: Request) -> Result | None:
        known = None
        with suppress(sqlite3.Error, NotFoundError):
            known = self._look_up(self.batch, request) if self.batch else None
        if not (known and known.body):
            return None
        if self._running and known.body["system_fingerprint"] not in self._running:
            return None
        self.reused += 1
        return replace(known, custom_id=request.custom_id, line=request.line, label=request.label)

    def _look_up(self, batch: Batch, request: Request) -> Result | None:
        query = "SELECT position FROM requests WHERE digest = ?"
        for (position,) in self._index.execute(query, [_key(request)]).fetchall():
            if position not in self._page:
                ahead = range(position, position + _READ_AHEAD)
                self._page = dict.fromkeys(ahead) | dict(self._batches.results_at(batch, ahead))
            return self._page[position]
        return None


def _add(index: sqlite3.Connection, request: Request, position: int) -> None:
    try:
        index.execute("INSERT OR IGNORE INTO requests VALUES (?, ?)", (_key(request), position))
    except sqlite3.Error as error:
        raise HaloqError(f"cannot keep the list of requests in TMPDIR: {error}") from None


def _key(request: Request) -> bytes:
    return bytes.fromhex(request.digest[:32])
