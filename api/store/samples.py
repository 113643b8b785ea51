"""Remembers the batch of a `--limit` sample, so that the full batch of its source need not run it again."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace

from haloq.api.store.batches import Batches
from haloq.api.store.leases import live_workers
from haloq.api.store.records import pack, unpack
from haloq.api.wire.errors import IncompleteError, NotFoundError
from haloq.api.wire.results import Result
from haloq.api.wire.source import BadLine, Request


class Sample:
    """The latest sample of the source called `name`."""

    def __init__(self, batches: Batches, name: str) -> None:
        self._batches = batches
        self._key = "haloq:sample:" + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
        self._answers: dict[str, Result] = {}  # by the digest of their request
        self.reused = 0

    def load(self) -> None:
        """Takes no answer of a model or build that the present workers do not run."""
        with self._batches.connection.commands() as redis:
            stored = redis.get(self._key)
        if not stored:
            return
        batch_id, digests = unpack(stored)
        running = {worker.fingerprint for worker in live_workers(self._batches.connection)}
        try:
            for result in self._batches.results(batch_id):
                current = result.body and (not running or result.body["system_fingerprint"] in running)
                if current and result.custom_id in digests:
                    self._answers[digests[result.custom_id]] = result
        except (NotFoundError, IncompleteError):
            return

    def answer(self, request: Request) -> Result | None:
        if not self._answers or request.digest not in self._answers:
            return None
        self.reused += 1
        known = self._answers[request.digest]
        return replace(known, custom_id=request.custom_id, line=request.line, label=request.label)

    def save(self, batch_id: str, items: Iterable[Request | BadLine]) -> None:
        digests = {item.custom_id: item.digest for item in items if isinstance(item, Request)}
        keep_seconds = self._batches.status(batch_id).keep_seconds
        with self._batches.connection.commands() as redis:
            redis.set(self._key, pack([batch_id, digests]), ex=keep_seconds)
