"""Lets in as many `haloq.complete` tasks as a worker has room for, and keeps the leases on their messages."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from haloq.api.store.deliveries import Deliveries
from haloq.api.wire.errors import StoreError

MOST_TASKS = 256
MOST_BYTES = 16 * 2**20
# For the memory plan. A message is held as it came, decoded, parsed and packed, and its task has a thread.
TASKS_BYTES = 4 * MOST_BYTES + MOST_TASKS * 2**17
_VISIT_SECONDS = 0.5
_TRANSIT_SECONDS = 5.0  # from the worker's own queue to Celery's consumer
_MOST_TRANSITS = 10  # a message that never arrives is one that Celery cannot read


@dataclass
class _Message:
    size_bytes: int
    taken_at: float
    arrived: bool = False
    deferred: bool = False  # it has a countdown, and needs no thread yet
    running: bool = False


class Intake:
    """`run` has a thread of its own. Any thread may call the other methods."""

    def __init__(self, deliveries: Deliveries, is_open: Callable[[], bool]) -> None:
        self._deliveries, self._is_open = deliveries, is_open
        self._lock = threading.Lock()
        self._held: dict[str, _Message] = {}
        self._finished: list[str] = []
        self._returned: dict[str, float] = {}
        self._failed_transits: Counter[str] = Counter()
        self._changed = threading.Event()
        self._closing = False
        self._renewed_at = self._last_arrival_at = 0.0
        self._arrived_up_to = 0.0  # when the latest message that has arrived was taken

    def __len__(self) -> int:
        return len(self._held)

    def run(self) -> None:
        """Until `close`. It then hands back all that it holds."""
        while True:
            closing = self._closing
            self._changed.clear()
            try:
                has_room = self._visit()
                if has_room and not self._changed.is_set():
                    self._deliveries.wait_for_message(_VISIT_SECONDS)
                elif not closing:
                    self._changed.wait(_VISIT_SECONDS)
            except StoreError:  # the dispatcher reports it
                time.sleep(0 if closing else _VISIT_SECONDS)
            if closing:
                return

    def close(self) -> None:
        self._closing = True
        self._changed.set()

    def note_arrival(self, task_id: str, deferred: bool) -> None:
        with self._lock:
            self._failed_transits.pop(task_id, None)
            if message := self._held.get(task_id):
                message.arrived, message.deferred = True, deferred
                self._last_arrival_at, self._arrived_up_to = time.monotonic(), message.taken_at

    def note_start(self, task_id: str) -> None:
        if message := self._held.get(task_id):
            message.running, message.deferred = True, False

    def note_reconnection(self) -> None:
        """Celery has dropped the messages whose tasks it had not begun."""
        for task_id, message in self._held.copy().items():
            if not message.running:
                self.hand_back(task_id)

    def still_holds(self, task_id: str) -> bool:
        """Asks Redis, and so fences off a worker that has slept past its lease."""
        return not self._deliveries.exchange(held=[task_id])[1]

    def finish(self, task_id: str) -> None:
        with self._lock:
            if self._held.pop(task_id, None):
                self._finished.append(task_id)
                self._changed.set()

    def hand_back(self, task_id: str, after_seconds: float = 0) -> None:
        with self._lock:
            if self._held.pop(task_id, None):
                self._returned[task_id] = after_seconds
        self._changed.set()

    def _visit(self) -> bool:
        """Says whether room is left."""
        self._give_up_on_the_missing()
        with self._lock:
            held, finished, returned = dict(self._held), self._finished[:], dict(self._returned)
        tasks = MOST_TASKS - sum(not message.deferred for message in held.values())
        size_bytes = MOST_BYTES - sum(message.size_bytes for message in held.values())
        if self._closing or not self._is_open():
            tasks = 0
        renews = time.monotonic() - self._renewed_at >= _VISIT_SECONDS
        # Celery may have a message before its lease is noted here, so it waits at the lock.
        with self._lock:
            taken, lost = self._deliveries.exchange(
                held=list(held) if renews else [],
                finished=finished,
                returned=returned,
                tasks=tasks,
                size_bytes=size_bytes,
            )
            self._renewed_at = time.monotonic() if renews else self._renewed_at
            del self._finished[: len(finished)]
            for task_id in returned:
                del self._returned[task_id]
            for task_id in lost:
                self._held.pop(task_id, None)
            self._held |= {task_id: _Message(size, time.monotonic()) for task_id, size in taken.items()}
        return len(taken) < tasks and sum(taken.values()) < size_bytes

    def _give_up_on_the_missing(self) -> None:
        """Messages arrive in order, so one that only waits behind others is not missing."""
        overdue = time.monotonic() - _TRANSIT_SECONDS
        if self._last_arrival_at >= overdue:
            overdue = min(overdue, self._arrived_up_to)
        for task_id, message in self._held.copy().items():
            if self._closing:
                self.hand_back(task_id)
            elif not message.arrived and message.taken_at < overdue:
                self._failed_transits[task_id] += 1
                is_hopeless = self._failed_transits[task_id] >= _MOST_TRANSITS
                self.finish(task_id) if is_hopeless else self.hand_back(task_id)
