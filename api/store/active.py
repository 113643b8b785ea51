"""The unfinished batches, for those who look at them every second or so."""

from haloq.api.store.batches import Batches
from haloq.api.wire.status import Batch

_RESTING_PER_LOOK = 8


class ActiveBatches:
    """A batch that only waits is seldom read again, so thousands of them cost little. For one thread."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._known: dict[str, Batch] = {}  # the one read longest ago first

    def look(self) -> list[Batch]:
        with self._batches.connection.commands() as redis:
            active = {batch_id.decode() for batch_id in redis.smembers("haloq:active")}
            leased = {lease.decode().partition(":")[0] for lease in redis.zrange("haloq:leases", 0, -1)}
        resting = [
            batch.id
            for batch in self._known.values()
            if batch.id in active
            and batch.sealed
            and not (batch.running or batch.retrying or batch.id in leased)
        ]
        known = {batch_id: self._known[batch_id] for batch_id in resting[_RESTING_PER_LOOK:]}
        fresh = self._batches.existing(list(active - known.keys()))
        self._known = known | {batch.id: batch for batch in fresh if not batch.finished}
        return list(self._known.values())
