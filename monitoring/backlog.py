"""The metrics of the shared Redis. Every process exports the same values, so queries take their `max`."""

import math
from collections.abc import Sequence

from haloq.api.schedules.store import Schedules
from haloq.api.store.active import ActiveBatches
from haloq.api.store.batches import Batches
from haloq.api.store.connection import Connection
from haloq.api.store.leases import live_workers
from haloq.api.wire.errors import HaloqError
from haloq.api.wire.status import Batch
from haloq.monitoring.families import Metrics, counter, gauge
from haloq.monitoring.sampler import Sampler

_TIMEOUT_SECONDS = 3.0


class BacklogMetrics(Sampler):
    rest_per_work = 200

    def __init__(self, redis_url: str) -> None:
        super().__init__()
        self._connection = Connection(redis_url, _TIMEOUT_SECONDS, retries=1)
        self._active = ActiveBatches(Batches(self._connection))
        self.problem: str | None = "Redis has not been asked yet"

    def read(self) -> Metrics:
        try:
            found, self.problem = [*self._read_redis(), *self._read_queue(), *self._read_schedules()], None
        except HaloqError as error:
            found, self.problem = [], str(error)
        yield from found
        yield gauge("haloq_redis_up", "Whether this process can use Redis.", self.problem is None)

    def _read_redis(self) -> Metrics:
        with self._connection.commands() as redis:
            state = redis.info("persistence")
        used_bytes, limit_bytes = self._connection.memory_bytes()
        writes = all(
            state.get(f"{file}_status", "ok") == "ok" for file in ("aof_last_write", "rdb_last_bgsave")
        )
        yield gauge("haloq_redis_used_bytes", "The memory that Redis holds.", used_bytes)
        yield gauge("haloq_redis_limit_bytes", "Its maxmemory, or half its machine.", limit_bytes or None)
        yield gauge("haloq_redis_persisting", "Whether its last write to disk succeeded.", writes)

    def _read_queue(self) -> Metrics:
        batches, workers = self._active.look(), live_workers(self._connection)
        with self._connection.commands() as redis:
            now, retries = redis.time()[0], int(redis.get("haloq:retries") or 0)
        requests = {
            "waiting": sum(queue.waiting for batch in batches for queue in batch.queues),
            "running": sum(batch.running for batch in batches),
        }
        oldest = min((batch.created_at for batch in batches if batch.queues), default=now)
        unsealed = sum(not batch.sealed for batch in batches)
        blocked = sum(batch.is_blocked(workers) for batch in batches)
        seconds_left = math.nan if blocked else _seconds_left(batches)
        yield gauge("haloq_queue_requests", "Unfinished requests.", requests, "state")
        yield gauge("haloq_queue_oldest_wait_seconds", "Of the waiting requests.", max(now - oldest, 0))
        yield gauge("haloq_queue_time_left_seconds", "NaN while it is unknown.", seconds_left)
        yield gauge("haloq_queue_batches", "Unfinished batches.", len(batches))
        yield gauge("haloq_queue_open_batches", "Those whose source is still being fed.", unsealed)
        yield gauge("haloq_queue_blocked_batches", "Those with requests that no worker can take.", blocked)
        yield gauge("haloq_queue_workers", "Workers that Redis has heard from lately.", len(workers))
        yield counter("haloq_queue_retries_total", "Requests that went back to the queue.", retries)

    def _read_schedules(self) -> Metrics:
        totals = Schedules(self._connection).totals()
        yield counter("haloq_schedule_firings_total", "Firings of all schedules.", totals.firings)
        yield counter("haloq_schedule_failed_firings_total", "Those that failed as a whole.", totals.failed)
        yield counter("haloq_schedule_missed_firings_total", "Due times without their own.", totals.missed)
        yield gauge(
            "haloq_schedule_overdue_seconds", "Since the earliest unfired time.", totals.overdue_seconds
        )


def _seconds_left(batches: Sequence[Batch]) -> float:
    """Batches share the workers, so their rates add up."""
    unfinished = sum(batch.unfinished for batch in batches)
    rate = sum(batch.requests_per_second or 0 for batch in batches)
    if not unfinished:
        return 0
    return unfinished / rate if rate else math.nan
