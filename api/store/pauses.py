"""Pauses that the operator has asked for. They lie in Redis, so that they outlast a restart of a worker."""

from haloq.api.store.connection import Connection
from haloq.api.store.leases import live_workers
from haloq.api.store.wakeups import wake_workers
from haloq.api.wire.errors import HaloqError, NotFoundError

_KEY = "haloq:pauses"  # by the end of each, which is infinite for one that lasts until `resume`
_EVERY_WORKER = ""
_LONGEST_SECONDS = 366 * 86400


def pause(connection: Connection, target: str | None, seconds: float | None) -> None:
    """The target is a worker's id or a host's name, or `None` for all."""
    if seconds is not None and not 0 < seconds <= _LONGEST_SECONDS:
        raise HaloqError("a pause lasts for more than no time and at most a year, or until it is ended")
    if target is not None:
        _require_worker(connection, target)
    connection.run("pause", target=target or _EVERY_WORKER, seconds=seconds)
    wake_workers(connection)


def resume(connection: Connection, target: str | None) -> None:
    paused = _pauses(connection)
    ended = set(paused)
    if target is not None:
        if target not in paused:
            _require_worker(connection, target)
        workers = [worker for worker in live_workers(connection) if target in (worker.id, worker.host)]
        ended = {target, *(worker.id for worker in workers)}
        if _EVERY_WORKER in paused:
            raise HaloqError("all workers were paused together: resume them all, and pause the others again")
        if hosts := {worker.host for worker in workers} & (paused.keys() - ended):
            raise HaloqError(f"the whole host is paused: resume {hosts.pop()}")
    if ended:
        with connection.commands() as redis:
            redis.zrem(_KEY, *ended)
        wake_workers(connection)


def paused_until(connection: Connection, worker_id: str, host: str) -> float | None:
    paused = _pauses(connection)
    return max((paused[each] for each in (_EVERY_WORKER, host, worker_id) if each in paused), default=None)


def _pauses(connection: Connection) -> dict[str, float]:
    with connection.commands() as redis, redis.pipeline(transaction=False) as pipeline:
        (seconds, microseconds), ends = pipeline.time().zrange(_KEY, 0, -1, withscores=True).execute()
    return {target.decode(): end for target, end in ends if end > seconds + microseconds / 1e6}


def _require_worker(connection: Connection, target: str) -> None:
    workers = live_workers(connection)
    if not any(target and target in (worker.id, worker.host) for worker in workers):
        known = ", ".join(worker.id for worker in workers) or "none"
        raise NotFoundError(f"there is no worker or host {target[:100]!r}. The workers are: {known}")
