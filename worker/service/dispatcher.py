"""The loop between a worker's tasks and its engine child. It keeps their leases, and gives them turns."""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from haloq.api.store.connection import Connection
from haloq.api.store.leases import LeasedRequest, Leases
from haloq.api.store.live import publish_deltas
from haloq.api.store.live_ids import is_live
from haloq.api.store.pauses import paused_until
from haloq.api.store.wakeups import listen_for_wakeups
from haloq.api.wire.errors import StoreError
from haloq.api.wire.results import Result
from haloq.monitoring.work import WorkMetrics
from haloq.worker.service import messages
from haloq.worker.service.batch_task import BatchTask, Claimed, Turn
from haloq.worker.service.batch_tasks import BatchTasks, start_in_thread
from haloq.worker.service.engine_process import Exited
from haloq.worker.service.in_flight import InFlight
from haloq.worker.service.presence import Presence
from haloq.worker.service.residency import Residency
from haloq.worker.service.result_log import log_result
from haloq.worker.service.supervisor import Supervisor

HEARTBEAT_SECONDS = 0.5
POLL_SECONDS = 2.0  # finds work whose wake-up was lost, and work that others handed back
# A stop takes at most the checkpoint's time and one call to a Redis that does not answer.
CHECKPOINT_SECONDS = 6.0
REDIS_TIMEOUT_SECONDS = 3.0
_log = logging.getLogger(__name__)


class Dispatcher:
    """Other threads may call `open_batch_task`, `wake` and `request_stop`."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.host = socket.gethostname()
        self.id = f"{self.host}-{os.getpid()}-{secrets.token_hex(2)}"
        self.settings = settings = supervisor.settings
        # Nothing is retried within a call: the loop comes round again.
        self._connection = connection = Connection(settings.redis_url, REDIS_TIMEOUT_SECONDS, retries=0)
        self._leases = {
            model: Leases(connection, self.id, model.names, settings.lease_seconds, model.vision, index == 0)
            for index, model in enumerate(settings.models)
        }
        self._own_leases, *self._other_leases = self._leases.values()
        self._supervisor, self._events = supervisor, supervisor.events
        self._in_flight = InFlight()
        self.batch_tasks = BatchTasks(lambda batch_id: start_in_thread(self.open_batch_task(batch_id)))
        self.residency = Residency(supervisor, connection, self._leases)
        self._presence = Presence(
            self.id, self.host, supervisor, self.residency, self._in_flight, self.batch_tasks
        )
        self._stop_at: float | None = None
        self._paused_until: float | None = None
        self._outage: str | None = None
        self._had_room = False
        self.has_stored = threading.Event()  # for a run, which clears it
        self._renew_at = self._claim_at = self._reconnect_at = 0.0
        self.metrics = WorkMetrics(self._presence.vitals(), settings.stall_seconds)

    @property
    def is_stopping(self) -> bool:
        return self._stop_at is not None

    def run(self, start_task: Callable[[str], None] | None = None) -> None:
        """Until `request_stop`. Raises `HaloqError` if the model cannot be loaded.

        `start_task` has a task run for a batch. By default that is done in a plain thread.
        """
        self.batch_tasks.start_task = start_task or self.batch_tasks.start_task
        listen_for_wakeups(self.settings.redis_url, self.wake)
        try:
            while not self.is_stopping:
                self._feed_engine()
                self.batch_tasks.collect(self._in_flight)
                self._visit_redis()
                self.residency.tend(self._paused_until, self._priority_in_hand())
                self._supervisor.tend()
                self.batch_tasks.end_idle(self._in_flight.batch_ids)
                self.metrics.vitals = self._presence.vitals()
                self._take_events(HEARTBEAT_SECONDS)
        finally:
            self._shut_down()

    def open_batch_task(self, batch_id: str, stays: bool = False) -> BatchTask:
        """The caller must run it."""
        task = BatchTask(batch_id, stays, self._own_leases, self._events.put, self._count)
        self._events.put(task)
        return task

    def wake(self, only_new_work: bool = False) -> None:
        self._claim_at = 0.0
        if not (only_new_work and self._supervisor.ready):
            self._renew_at = 0.0
        self._events.put(None)

    def request_stop(self) -> None:
        self._stop_at = self._stop_at or time.monotonic() + CHECKPOINT_SECONDS
        self._events.put(None)

    def _take_events(self, wait_seconds: float) -> None:
        for event in self._supervisor.next_events(wait_seconds):
            match event:
                case BatchTask():
                    self.batch_tasks.add(event)
                case Claimed():
                    self._receive(event)
                case (
                    messages.Identified()
                    | messages.Ready()
                    | messages.Failed()
                    | messages.Report()
                    | Exited()
                ):
                    self._hear(event)
                case Exception():
                    raise event

    def _receive(self, claim: Claimed) -> None:
        self.batch_tasks.end_turn(claim.batch_id)
        self._claim_at = 0.0
        if self._supervisor.ready and claim.turn.leases is self._leases[self._supervisor.model]:
            self._in_flight.add(claim.requests)
        else:
            self._in_flight.returned += [(request, None) for request in claim.requests]

    def _hear(self, event: messages.FromEngine | Exited) -> None:
        crash = self._supervisor.observe(event)
        match event:
            case messages.Ready():
                self._claim_at = 0.0
                self.residency.note_load()
            case messages.Report(received=received, waiting=waiting, answers=answers):
                if event.deltas and not self._outage:
                    with suppress(StoreError):  # the result has the whole text
                        publish_deltas(self._connection, event.deltas)
                self._in_flight.note_begun(received - waiting)
                for part_answer in event.part_answers:
                    self._in_flight.answer_part(*part_answer)
                for answer in answers:
                    self._claim_at = 0.0
                    if answer.needed_context and not self.settings.alone:
                        self._in_flight.leave_for_larger_worker(answer.ticket, answer.needed_context)
                    else:
                        self._in_flight.answer(answer.ticket, answer.result)
            case Exited():
                self._in_flight.hand_back(crash)
                self._renew_at = 0.0

    def _feed_engine(self) -> None:
        if self._supervisor.ready and (taken := self._in_flight.take_for_engine()):
            assignments = [
                messages.Assignment(each.ticket, each.packed, each.submitted_at, each.part_answers)
                for each in taken
            ]
            self._supervisor.send(messages.Work(assignments))

    def _visit_redis(self) -> None:
        if time.monotonic() < self._reconnect_at:
            return
        try:
            if time.monotonic() >= self._renew_at or self._presence.has_changed:
                self._beat()
            trouble = next((task.trouble for task in self.batch_tasks if task.trouble), None)
            if not trouble:
                self._look_for_work()
        except StoreError as error:
            trouble, self._reconnect_at = str(error), time.monotonic() + HEARTBEAT_SECONDS
        if trouble and trouble != self._outage:
            _log.warning("%s. The worker keeps what it has, and goes on trying", trouble)
        elif self._outage and not trouble:
            _log.info("Redis answers again")
        self._outage = trouble

    def _beat(self) -> None:
        self._renew_at = time.monotonic() + HEARTBEAT_SECONDS  # first, so that a wake-up meanwhile is kept
        self._paused_until = paused_until(self._connection, self.id, self.host)
        self.residency.tend(self._paused_until, self._priority_in_hand())
        self.residency.look(self._priority_in_hand())
        lost = self._own_leases.renew(
            self._in_flight.leases.union(*(task.leases for task in self.batch_tasks)),
            self._presence.announce(),
            prefills=self._presence.prefills(),
            claiming=self.batch_tasks.slow_claims,
            other_models=self._other_leases,
        )
        if tickets := self._in_flight.forget(lost):
            _log.info(
                "dropping %d requests: their batch has ended, or their lease ran out",
                len(tickets),
                extra={"batch_ids": sorted({lease.partition(":")[0] for lease in lost})},
            )
            self._supervisor.send(messages.Cancel(tickets))
            self._claim_at = 0.0

    def _look_for_work(self) -> None:
        now, info = time.monotonic(), self._supervisor.info
        if not (info and self._supervisor.ready) or self.is_stopping:
            return
        room = None if self.residency.next_model else self._in_flight.room(info, self.settings.held_bytes)
        live_room = (self._in_flight.live_room() or room) if self.batch_tasks.may_offer(live=True) else None
        room = room if self.batch_tasks.may_offer(live=False) else None
        is_due, self._had_room = now >= self._claim_at or (room and not self._had_room), room is not None
        if not (is_due and (room or (live_room and not self.settings.alone))):
            return
        self._claim_at = now + POLL_SECONDS  # before the call, so that a wake-up during it is kept
        leases = self._leases[self._supervisor.model]
        batch = leases.next_batch(info.context)
        if batch and (allowed := live_room if is_live(batch.id) else room):
            self.batch_tasks.offer(batch.id, Turn(leases, info.context, allowed, batch.priority))

    def _priority_in_hand(self) -> int | None:
        in_hand = self._in_flight.batch_ids
        return max((task.priority for task in self.batch_tasks if task.batch_id in in_hand), default=None)

    def _count(self, request: LeasedRequest, result: Result) -> None:
        self.has_stored.set()
        seconds = time.monotonic() - request.leased_at
        self.metrics.count(result, time.time() - seconds - request.submitted_at, seconds)
        log_result(request.batch_id, result, seconds)

    def _shut_down(self) -> None:
        deadline = self._stop_at = self._stop_at or time.monotonic()
        if self._supervisor.process and not self._in_flight:
            self._supervisor.process.kill()  # it has nothing to save
        self._supervisor.unload()
        while self._supervisor.process and (left_seconds := deadline - time.monotonic()) > 0:
            self._take_events(left_seconds)
        if self._supervisor.process:
            self._supervisor.process.kill()
        try:
            self._hand_everything_back(time.monotonic() + REDIS_TIMEOUT_SECONDS)
            self._own_leases.sign_off()
        except StoreError as error:
            _log.warning("%s. The leases will run out by themselves", error)

    def _hand_everything_back(self, deadline: float) -> None:
        while True:
            self._in_flight.hand_back()
            self.batch_tasks.collect(self._in_flight)
            self.batch_tasks.end_idle((), even_those_that_stay=True)
            if not (left := list(self.batch_tasks)):
                return
            if (left_seconds := deadline - time.monotonic()) <= 0:
                raise StoreError(left[0].trouble or f"Redis at {self._connection.address} is too slow")
            self._take_events(left_seconds)
