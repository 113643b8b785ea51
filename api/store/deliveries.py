"""Leases on the Celery messages of `haloq.complete`, so that such a task outlives its worker."""

from collections.abc import Mapping, Sequence

from haloq.api.store.broker import COMPLETE_QUEUE, KEY_PREFIX
from haloq.api.store.connection import Connection

OWN_QUEUE_SECONDS = 600  # the queue of a dead worker goes after so long
# Celery keeps a list for each of four ranges of priority.
_RANGES = ("", "\x06\x163", "\x06\x166", "\x06\x169")
_LISTS = [KEY_PREFIX + COMPLETE_QUEUE + suffix for suffix in _RANGES]


def own_queue(worker_id: str) -> str:
    return f"worker.{worker_id}"


class Deliveries:
    def __init__(self, connection: Connection, worker_id: str, lease_seconds: float) -> None:
        self._connection, self._worker_id, self._lease_seconds = connection, worker_id, lease_seconds

    def exchange(
        self,
        *,
        held: Sequence[str] = (),
        finished: Sequence[str] = (),
        returned: Mapping[str, float] | None = None,
        tasks: int = 0,
        size_bytes: int = 0,
    ) -> tuple[dict[str, int], list[str]]:
        """Renews, ends and hands back leases by task id, the last after so many seconds, and takes new ones.

        Returns the size of each message that is now in the worker's own queue, and the lost ones of `held`.
        """
        taken, lost = self._connection.run(
            "deliver",
            worker=self._worker_id,
            lease_seconds=self._lease_seconds,
            queues=_LISTS,
            own_queue=KEY_PREFIX + own_queue(self._worker_id) + _RANGES[-1],  # a live call's task passes them
            own_queue_seconds=OWN_QUEUE_SECONDS,
            held=held,
            finished=finished,
            returned=returned or {},
            tasks=tasks,
            bytes=size_bytes,
        )
        return {task_id.decode(): size for task_id, size in taken}, [task_id.decode() for task_id in lost]

    def wait_for_message(self, seconds: float) -> None:
        """Only one with the usual priority ends the wait early."""
        with self._connection.commands() as redis:
            redis.blmove(_LISTS[0], _LISTS[0], seconds, "RIGHT", "RIGHT")  # this leaves it in its place
