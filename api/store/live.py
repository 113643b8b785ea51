"""Live calls: small batches ahead of all others, for which someone waits, and their streamed deltas."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from haloq.api.store.connection import Connection
from haloq.api.store.live_ids import new_live_id
from haloq.api.store.records import PackedRequest, unpack_result
from haloq.api.store.routes import Router
from haloq.api.wire.deltas import Delta
from haloq.api.wire.errors import HaloqError, StoreError
from haloq.api.wire.results import Result
from haloq.api.wire.source import Request

_ABANDONED_SECONDS = 30  # a call whose server has died ends after so long
_ALWAYS_ROOM_BYTES = 2**18  # so that a Redis full of batches still takes a question


class TooManyCallsError(HaloqError):
    """The same call may work in a moment."""


class LiveCall:
    """The server's side of one call. `close` may come from any thread."""

    def __init__(self, connection: Connection, streamed: bool) -> None:
        self.has_ended = False
        self._id = new_live_id(streamed)
        self._connection = connection
        self._read_up_to = b"0"
        self._total = 0

    def open(
        self, url: str, bodies: Sequence[dict[str, Any]], most_calls: int, label: dict[str, Any] | None = None
    ) -> None:
        # The name goes into a request's seed, so calls that give none get different answers.
        requests = [
            Request(f"{self._id}/{position}", url, body, label=label) for position, body in enumerate(bodies)
        ]
        router, self._total = Router(), len(requests)
        packed = [PackedRequest.of(request) for request in requests]
        routes = [
            router.route(request, position) | {"payloads": list(packed[position].payloads)}
            for position, request in enumerate(requests)
        ]
        payloads = {digest: payload for each in packed for digest, payload in each.payloads.items()}
        values = [*(each.record for each in packed), *payloads.values()]
        if (size_bytes := sum(map(len, values))) > _ALWAYS_ROOM_BYTES:
            self._connection.require_room(size_bytes)
        fields = {"routes": routes, "payloads": list(payloads), "most_calls": most_calls}
        if not self._connection.run(
            "open_live", values, batch=self._id, seconds=_ABANDONED_SECONDS, **fields
        ):
            raise TooManyCallsError(
                f"there are {most_calls} live calls already: call again later, send a batch, "
                "or raise --max-live-calls"
            )

    def deltas(self, wait_seconds: float) -> list[tuple[int, Delta]]:
        """The new ones, each with its request's position. Returns as soon as there is one, or the end."""
        key, wait_ms = self._key("deltas"), int(wait_seconds * 1000)
        with self._connection.commands() as redis, redis.pipeline(transaction=False) as pipeline:
            pipeline.xtrim(key, minid=self._read_up_to, approximate=False)  # log-probabilities are large
            _, streams = pipeline.xread({key: self._read_up_to}, block=wait_ms).execute()
        found = []
        for entry_id, fields in streams[0][1] if streams else []:
            self._read_up_to = entry_id
            for name, value in fields.items():
                if name == b"end":
                    self.has_ended = True
                else:
                    found += [(int(name), Delta(*delta)) for delta in json.loads(value)]
        return found

    def renew(self) -> None:
        status = self._connection.run("renew_live", batch=self._id, seconds=_ABANDONED_SECONDS)
        self.has_ended |= status != b"in_progress"
        if not self.has_ended and (refusal := self._connection.refusal()):
            raise StoreError(refusal)  # so no worker can store the answer

    def results(self) -> list[Result]:
        with self._connection.commands() as redis:
            stored = redis.hmget(self._key("results"), list(range(self._total)))
        if not all(stored):
            raise StoreError(f"Redis at {self._connection.address} has lost the call: call again")
        return [unpack_result(record) for record in stored]

    def close(self) -> None:
        """Cancels it if it still runs, and frees all that it holds."""
        with suppress(StoreError):  # it then ends by itself
            self._connection.run("stop", batch=self._id, status="cancelled", delete=True)

    def _key(self, part: str) -> str:
        return f"haloq:batch:{self._id}:{part}"


def publish_deltas(connection: Connection, deltas: Sequence[tuple[str, Sequence[Delta]]]) -> None:
    """Takes them by ticket. Losing some only delays their text until the result."""
    if deltas:
        lines = [dict(zip(("lease", "request"), ticket.rsplit("/", 1), strict=True)) for ticket, _ in deltas]
        connection.run("deltas", [json.dumps(each).encode() for _, each in deltas], lines=lines)
