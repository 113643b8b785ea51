"""Pauses that the operator has asked for. They lie in Redis, so that they outlast a restart of a worker."""

import math
from collections.abc import Iterable

from haloq.api.store.connection import Connection
from haloq.api.store.wakeups import wake_workers

EVERY_WORKER = ""
_KEY = "haloq:pauses"


def pause(connection: Connection, target: str, seconds: float | None) -> None:
    """The target is a worker's id, a host's name or `EVERY_WORKER`."""
    connection.run("pause", target=target, seconds=seconds)
    wake_workers(connection)


def resume(connection: Connection, targets: Iterable[str] | None) -> None:
    """`None` ends every pause."""
    with connection.commands() as redis:
        redis.delete(_KEY) if targets is None else redis.zrem(_KEY, *targets)
    wake_workers(connection)


def pauses(connection: Connection) -> dict[str, float]:
    """When each target's pause ends. That is infinite if it lasts until `resume`."""
    with connection.commands() as redis, redis.pipeline(transaction=False) as pipeline:
        (seconds, microseconds), ends = pipeline.time().zrange(_KEY, 0, -1, withscores=True).execute()
    return {target.decode(): end for target, end in ends if end > seconds + microseconds / 1e6}


def paused_until(connection: Connection, worker_id: str, host: str) -> float | None:
    found = pauses(connection)
    end = max(found.get(target, -math.inf) for target in (EVERY_WORKER, host, worker_id))
    return end if end > 0 else None
