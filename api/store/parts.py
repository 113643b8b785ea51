"""Answers to the parts of a long document, kept until the whole is answered. A crash then loses none.

They are found by the request's content, so that a retry, another worker or a resumed `run` has them too.
"""

import hashlib
from collections.abc import Sequence

from haloq.api.store.connection import Connection
from haloq.api.store.records import PackedRequest

PARTS_PREFIX = "haloq:parts:"
KEEP_SECONDS = 7 * 86400


def load_parts(connection: Connection, requests: Sequence[PackedRequest]) -> list[dict[str, str]]:
    """For each request, its answers by name."""
    places = [at for at, request in enumerate(requests) if request.splits_document()]
    with connection.commands() as redis, redis.pipeline(transaction=False) as pipeline:
        for at in places:
            pipeline.hgetall(_key(requests[at]))
        found = dict(zip(places, pipeline.execute(), strict=True))
    return [
        {name.decode(): answer.decode() for name, answer in found.get(at, {}).items()}
        for at in range(len(requests))
    ]


def save_parts(connection: Connection, answers: Sequence[tuple[PackedRequest, str, str]]) -> None:
    with connection.commands() as redis, redis.pipeline() as pipeline:
        for request, name, answer in answers:
            pipeline.hset(_key(request), name, answer).expire(_key(request), KEEP_SECONDS)
        pipeline.execute()


def forget_parts(connection: Connection, requests: Sequence[PackedRequest]) -> None:
    if requests:
        with connection.commands() as redis:
            redis.unlink(*map(_key, requests))


def _key(request: PackedRequest) -> str:
    return PARTS_PREFIX + hashlib.sha256(request.record).hexdigest()
