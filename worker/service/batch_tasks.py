"""A worker's running tasks, by batch, and whose turn it is to claim. Only the dispatcher's thread calls."""

import threading
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field

from haloq.api.store.live_ids import is_live
from haloq.worker.service.batch_task import BatchTask, Turn
from haloq.worker.service.in_flight import InFlight

RESEND_SECONDS = 2.0  # a task that has not begun by then is taken for lost
_LONGEST_SILENCE_SECONDS = 10.0
_SLOW_CLAIM_SECONDS = 0.5


@dataclass
class _Offer:
    batch_id: str
    turn: Turn
    taken: bool = False
    made_at: float = field(default_factory=time.monotonic)


class BatchTasks:
    def __init__(self, start_task: Callable[[str], None]) -> None:
        """`start_task` causes one to open for a batch. Its message may be lost or doubled."""
        self.start_task = start_task
        self._first_sent_at: float | None = None  # of the tasks since the last that began
        self._last_sent_at = 0.0
        self._by_batch: dict[str, BatchTask] = {}
        self._spare: list[BatchTask] = []  # their batch has another
        # One turn at a time keeps the room exact. Live calls have their own, lest a large claim delay them.
        self._offers: dict[bool, _Offer] = {}

    def __iter__(self) -> Iterator[BatchTask]:
        return iter([*self._by_batch.values(), *self._spare])

    @property
    def slow_claims(self) -> list[str]:
        """The batches of which a lease may be on its way here."""
        before = time.monotonic() - _SLOW_CLAIM_SECONDS
        return [offer.batch_id for offer in self._offers.values() if offer.taken and offer.made_at < before]

    @property
    def trouble(self) -> str | None:
        still_sends = time.monotonic() - self._last_sent_at < _LONGEST_SILENCE_SECONDS
        if (
            still_sends
            and self._last_sent_at - (self._first_sent_at or self._last_sent_at) > 2 * RESEND_SECONDS
        ):
            return (
                "Celery starts no task for it: Redis takes no writes, its queue is cancelled or "
                "rate limited, or it is reconnecting"
            )
        return None

    def may_offer(self, live: bool) -> bool:
        offer = self._offers.get(live)
        return not offer or (not offer.taken and time.monotonic() - offer.made_at >= RESEND_SECONDS)

    def offer(self, batch_id: str, turn: Turn) -> None:
        self._offers[is_live(batch_id)] = _Offer(batch_id, turn)
        if batch_id in self._by_batch:
            self._hand_over(batch_id)
        else:
            self._last_sent_at = time.monotonic()
            self._first_sent_at = self._first_sent_at or self._last_sent_at
            self.start_task(batch_id)

    def add(self, task: BatchTask) -> None:
        self._first_sent_at = None
        if self._by_batch.setdefault(task.batch_id, task) is task:
            self._hand_over(task.batch_id)
        else:
            self._spare.append(task)

    def end_turn(self, batch_id: str) -> None:
        del self._offers[is_live(batch_id)]

    def collect(self, in_flight: InFlight) -> None:
        """Gives each task what it has to tell Redis."""
        for request, name, answer in in_flight.answered_parts:
            self._by_batch[request.batch_id].answered_parts.append((request.packed, name, answer))
        for request, needed_context in in_flight.returned:
            self._by_batch[request.batch_id].returned.append((request, needed_context))
        for request, result in in_flight.answered:
            self._by_batch[request.batch_id].answered.append((request, result))
        for outbox in (in_flight.answered_parts, in_flight.returned, in_flight.answered):
            for request, *_ in outbox:
                self._by_batch[request.batch_id].nudge()
            outbox.clear()

    def end_idle(self, in_hand: Container[str], even_those_that_stay: bool = False) -> None:
        claiming = [offer.batch_id for offer in self._offers.values() if offer.taken]
        for task in self:
            is_spare = self._by_batch.get(task.batch_id) is not task
            has_work = not is_spare and (task.batch_id in in_hand or task.batch_id in claiming)
            if task.is_settled and not has_work and (even_those_that_stay or not task.stays):
                self._spare.remove(task) if is_spare else self._by_batch.pop(task.batch_id)
                task.end()

    def _hand_over(self, batch_id: str) -> None:
        offer = self._offers.get(is_live(batch_id))
        if offer and offer.batch_id == batch_id and not offer.taken:
            offer.taken = True
            self._by_batch[batch_id].give(offer.turn)


def start_in_thread(task: BatchTask) -> None:
    threading.Thread(target=task.run, daemon=True).start()
