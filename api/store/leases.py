"""The worker's side of the store. A result counts only while its lease is held."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate
from typing import Any, NamedTuple

from haloq.api.store.connection import Connection
from haloq.api.store.parts import forget_parts, load_parts, save_parts
from haloq.api.store.records import PackedRequest, pack_result, unpack
from haloq.api.store.routes import queue_name
from haloq.api.wire.errors import StoreFullError
from haloq.api.wire.results import Result
from haloq.api.wire.status import Prefill, Worker

# So many requests with a common prefix stay together. More than that repay a second prefill.
GROUP_REQUESTS = 64


@dataclass(frozen=True)
class LeasedRequest:
    lease: str
    key: str  # within its batch: the position of its line
    packed: PackedRequest
    submitted_at: float
    tokens: int  # a guess at the prompt, less what it shares with the request before it
    strikes: int  # how often an engine crashed while it had this request
    part_answers: Mapping[str, str] = field(default_factory=dict, kw_only=True)  # of a long document
    leased_at: float = field(default_factory=time.monotonic, compare=False, kw_only=True)

    @property
    def ticket(self) -> str:
        """Differs each time that the request is leased."""
        return f"{self.lease}/{self.key}"

    @property
    def batch_id(self) -> str:
        return self.lease.partition(":")[0]


class WaitingBatch(NamedTuple):
    id: str
    priority: int


class Leases:
    def __init__(
        self,
        connection: Connection,
        worker_id: str,
        names: Sequence[str],
        seconds: float,
        vision: bool = False,
        takes_unnamed: bool = True,
    ) -> None:
        """For one model. `takes_unnamed` gives it the requests that name none."""
        names = ["", *names] if takes_unnamed else names
        self._connection = connection
        self._worker_id = worker_id
        self._serves: dict[str, Any] = {
            "queues": [queue_name(model, with_images=False) for model in names],
            "image_queues": [queue_name(model, with_images=True) for model in names],
            "vision": vision,
        }
        self._seconds = seconds
        self._refusal: str | None = None  # of the last results, by a full Redis

    def next_batch(self, context: int) -> WaitingBatch | None:
        """The one whose turn it is."""
        reply = self._connection.run("claim", context=context, requests=0, **self._serves)
        return WaitingBatch(reply[0].decode(), int(reply[1])) if reply else None

    def claim(
        self, context: int, requests: int, tokens: int, size_bytes: int = 2**30, batch_id: str | None = None
    ) -> list[LeasedRequest]:
        """Requests of one batch, by default the next, up to about the room given, which must not be zero."""
        reply = self._connection.run(
            "claim",
            worker=self._worker_id,
            batch=batch_id,
            context=context,
            requests=requests,
            tokens=tokens,
            bytes=size_bytes,
            group_requests=GROUP_REQUESTS,
            lease_seconds=self._seconds,
            **self._serves,
        )
        if reply is None:
            return []
        lease, submitted_at, taken, pairs = reply
        payloads = {digest.decode(): payload for digest, payload in pairs}
        leased = [
            LeasedRequest(
                lease.decode(), key.decode(), _packed(record, payloads), float(submitted_at), *sizes
            )
            for key, record, *sizes in taken
        ]
        parts = load_parts(self._connection, [request.packed for request in leased])
        return [replace(request, part_answers=known) for request, known in zip(leased, parts, strict=True)]

    def keep_parts(self, answers: Sequence[tuple[PackedRequest, str, str]]) -> None:
        save_parts(self._connection, answers)

    def finish(self, answered: Sequence[tuple[LeasedRequest, Result]], most_bytes: int = 2**30) -> list[bool]:
        """Stores the first results, as many as suit one call. Says for each of those whether it counted."""
        records = [pack_result(result) for _, result in answered]
        sizes = accumulate(map(len, records))
        answered = answered[: max(1, sum(size <= most_bytes for size in sizes))]
        lines = [
            {
                "lease": request.lease,
                "request": request.key,
                "tally": result.tally(),
                "keep_request": result.failure is not None or result.cut_off,  # for a retry
            }
            for request, result in answered
        ]
        stored = self._store(records[: len(lines)], lines)
        whole = [request.packed for request, result in answered if result.body and "split" in result.body]
        forget_parts(self._connection, whole)
        return [bool(flag) for flag in stored]

    def _store(self, records: list[bytes], lines: list[dict[str, Any]]) -> Any:
        """Redis counts the call itself as used, so one that is larger than its room must be let past."""
        if not self._refusal:
            try:
                return self._connection.run("finish", records, lines=lines)
            except StoreFullError as error:
                self._refusal = str(error)
        # Sending it again first would only fill the client's buffer again.
        used_bytes, limit_bytes = self._connection.memory_bytes()
        if used_bytes >= limit_bytes > 0:
            raise StoreFullError(self._refusal)
        self._refusal = None
        return self._connection.run("finish", records, lines=lines, past_limit=True)

    def release(self, returned: Sequence[tuple[LeasedRequest, int | None]]) -> None:
        """Hands requests back with their strikes, and with the context needed by any that was too long."""
        lines = [
            {"lease": request.lease, "request": request.key, "strikes": request.strikes}
            | ({"needs": needed_context} if needed_context else {})
            for request, needed_context in returned
        ]
        self._connection.run("release", lines=lines)

    def cancel(self, batch_id: str) -> None:
        self._connection.run("stop", batch=batch_id, status="cancelled")

    def renew(
        self,
        leases: Iterable[str],
        record: Worker,
        *,
        prefills: Mapping[str, Prefill] | None = None,
        claiming: Sequence[str] = (),
        other_models: Sequence["Leases"] = (),
    ) -> set[str]:
        """Returns the leases that are lost: overdue and taken back, or of a batch that has ended."""
        with_vision = [each._serves for each in (self, *other_models) if each._serves["vision"]]
        lost = self._connection.run(
            "renew",
            worker=self._worker_id,
            leases=list(leases),
            lease_seconds=self._seconds,
            record=json.dumps(vars(record)),
            prefills={batch_id: json.dumps(vars(each)) for batch_id, each in (prefills or {}).items()},
            claiming=claiming,
            vision_queues=[queue for serves in with_vision for queue in serves["image_queues"]],
        )
        return {lease.decode() for lease in lost}

    def sign_off(self) -> None:
        with self._connection.commands() as redis:
            redis.delete(f"haloq:worker:{self._worker_id}")


def live_workers(connection: Connection) -> list[Worker]:
    with connection.commands() as redis:
        ids = sorted(redis.zrange("haloq:workers", 0, -1))
        stored = redis.mget([b"haloq:worker:" + worker_id for worker_id in ids]) if ids else []
    known = {each.name for each in fields(Worker)}  # a newer worker may tell more
    return [
        Worker(**{name: value for name, value in json.loads(record).items() if name in known})
        for record in stored
        if record
    ]


def _packed(record: bytes, payloads: Mapping[str, bytes]) -> PackedRequest:
    references = unpack(record)["references"] if payloads else []
    return PackedRequest(record, {digest: payloads[digest] for _, digest in references})
