"""The worker's one loop, between Redis and the engine child."""

import logging
import os
import queue
import secrets
import signal
import socket
import time

from haloq.api.store.connection import Connection
from haloq.api.store.leases import LeasedRequest, Leases
from haloq.api.wire.errors import StoreError
from haloq.api.wire.results import Result
from haloq.api.wire.status import Worker, WorkerState
from haloq.monitoring.work import Vitals, WorkMetrics
from haloq.worker.service import messages
from haloq.worker.service.engine_process import EngineEvent, Exited
from haloq.worker.service.holdings import Holdings
from haloq.worker.service.result_log import log_result
from haloq.worker.service.supervisor import Supervisor
from haloq.worker.service.wake_consumer import consume_wakeups

HEARTBEAT_SECONDS = 0.5
POLL_SECONDS = 2.0  # finds work whose wake-up was lost, and work that others handed back
# A stop takes at most the checkpoint's time and one call to a Redis that does not answer.
CHECKPOINT_SECONDS = 6.0
REDIS_TIMEOUT_SECONDS = 3.0
_RESULTS_PER_CALL = 32  # so that a call fits its timeout on a slow link
_log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, supervisor: Supervisor) -> None:
        self.id = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self._settings = settings = supervisor.settings
        self._started_at = time.time()
        # Nothing is retried within a call: the loop comes round again.
        connection = Connection(settings.redis_url, REDIS_TIMEOUT_SECONDS, retries=0)
        self._leases = Leases(connection, self.id, settings.names, settings.lease_seconds, settings.vision)
        self._supervisor, self._events = supervisor, supervisor.events
        self._holdings = Holdings()
        self._stop_at: float | None = None
        self._told_state: WorkerState | None = None
        self._outage: str | None = None
        self._renew_at = self._claim_at = self._reconnect_at = 0.0
        self._busy_at = time.monotonic()
        self.metrics = WorkMetrics(self._vitals(), settings.stall_seconds)

    def run(self) -> None:
        """Until SIGTERM or SIGINT. Raises `HaloqError` if the model cannot be loaded."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._request_stop())
        self._supervisor.tend()
        consume_wakeups(self._settings.redis_url, self.id, self._wake)
        try:
            while self._stop_at is None:
                self._take_events(HEARTBEAT_SECONDS)
                self._supervisor.tend()
                self.metrics.vitals = self._vitals()
                self._visit_redis()
                self._feed_engine()
        finally:
            self._shut_down()

    def _record(self) -> Worker:
        """What `status` and the metrics see of this worker."""
        info = self._supervisor.info
        return Worker(
            id=self.id,
            names=list(self._settings.names),
            state=self._state(),
            started_at=self._started_at,
            context=info.context if info else None,
            vision=self._settings.vision,
            fingerprint=info.fingerprint if info else None,
            backend=f"{info.backend} ({info.backend_reason})" if info else None,
            requests=len(self._holdings),
            problem=self._supervisor.problem,
            counters=self._supervisor.counters | {"engine_restarts": self._supervisor.restarts},
        )

    def _vitals(self) -> Vitals:
        process = self._supervisor.process
        return Vitals(self._record(), process.pid if process else None, self._supervisor.heard_at)

    def _state(self) -> WorkerState:
        if not self._supervisor.wanted:
            return "unloaded"
        if not self._supervisor.ready:
            return "loading"
        return "working" if self._holdings else "idle"

    def _wake(self) -> None:
        self._claim_at = 0.0
        self._events.put(None)

    def _request_stop(self) -> None:
        self._stop_at = self._stop_at or time.monotonic() + CHECKPOINT_SECONDS
        self._events.put(None)

    def _take_events(self, wait_seconds: float) -> None:
        try:
            event = self._events.get(timeout=wait_seconds)
            while True:
                if event is not None:
                    self._handle(event)
                event = self._events.get_nowait()
        except queue.Empty:
            return

    def _handle(self, event: EngineEvent) -> None:
        crash = self._supervisor.observe(event)
        match event:
            case messages.Ready():
                self._claim_at, self._busy_at = 0.0, time.monotonic()
            case messages.Report(received=received, waiting=waiting, answers=answers):
                self._holdings.note_begun(received - waiting)
                for part_answer in event.part_answers:
                    self._holdings.answer_part(*part_answer)
                for answer in answers:
                    self._claim_at = 0.0
                    if answer.needed_context and not self._settings.alone:
                        self._holdings.leave_for_larger_worker(answer.ticket, answer.needed_context)
                    else:
                        self._holdings.answer(answer.ticket, answer.result)
            case Exited():
                self._holdings.hand_back(crash)

    def _visit_redis(self) -> None:
        if time.monotonic() < self._reconnect_at:
            return
        try:
            self._renew()  # before storing, which a full Redis refuses
            self._settle()
            self._renew()  # a worker that has turned idle says so before it looks, or it could miss a wake-up
            self._look_for_work()
        except StoreError as error:
            if self._outage is None:
                _log.warning("%s. The worker keeps what it has, and goes on trying", error)
            self._outage, self._reconnect_at = str(error), time.monotonic() + HEARTBEAT_SECONDS
        else:
            if self._outage is not None:
                _log.info("Redis answers again")
            self._outage = None

    def _renew(self) -> None:
        if time.monotonic() < self._renew_at and self._state() == self._told_state:
            return
        record = self._record()
        lost = self._leases.renew(self._holdings.leases, record)
        self._told_state, self._renew_at = record.state, time.monotonic() + HEARTBEAT_SECONDS
        if tickets := self._holdings.forget(lost):
            _log.info(
                "dropping %d requests: their batch has ended, or their lease ran out",
                len(tickets),
                extra={"batch_ids": sorted({lease.partition(":")[0] for lease in lost})},
            )
            self._supervisor.send(messages.Cancel(tickets))
            self._claim_at = 0.0

    def _settle(self) -> None:
        if parts := self._holdings.answered_parts:
            self._leases.keep_parts(parts)
            parts.clear()
        if returned := self._holdings.returned:
            self._leases.release(returned)
            returned.clear()
        while answered := self._holdings.answered[:_RESULTS_PER_CALL]:
            for (request, result), stored in zip(answered, self._leases.finish(answered), strict=True):
                if stored:
                    self._report(request, result)
            del self._holdings.answered[: len(answered)]

    def _report(self, request: LeasedRequest, result: Result) -> None:
        seconds = time.monotonic() - request.leased_at
        self.metrics.count(result, time.time() - seconds - request.submitted_at, seconds)
        log_result(request.batch_id, result, seconds)

    def _look_for_work(self) -> None:
        now, info = time.monotonic(), self._supervisor.info
        if info is None or now < self._claim_at or self._stop_at:
            return
        if not self._supervisor.ready:
            self._claim_at = now + POLL_SECONDS
            if self._settings.idle_unload_seconds is not None and self._supervisor.process is None:
                self._supervisor.wanted = self._leases.has_work(info.context)
            return
        while room := self._holdings.room(info, self._settings.held_bytes):
            self._claim_at = now + POLL_SECONDS  # before the call, so that a wake-up during it is kept
            if not (claimed := self._leases.claim(info.context, *room)):
                return
            self._claim_at = 0.0
            self._holdings.add(claimed)

    def _feed_engine(self) -> None:
        if not self._supervisor.ready:
            return
        if taken := self._holdings.take_for_engine():
            assignments = [
                messages.Assignment(each.ticket, each.packed, each.submitted_at, each.part_answers)
                for each in taken
            ]
            self._supervisor.send(messages.Work(assignments))
        patience_seconds = self._settings.idle_unload_seconds
        if self._holdings:
            self._busy_at = time.monotonic()
        elif patience_seconds is not None and time.monotonic() - self._busy_at > patience_seconds:
            _log.info("no work: unloading the model")
            self._supervisor.unload()

    def _shut_down(self) -> None:
        deadline = self._stop_at or time.monotonic()
        if self._supervisor.process and not self._holdings:
            self._supervisor.process.kill()  # it has nothing to save, and may be deep in a load
        self._supervisor.unload()
        while self._supervisor.process and (left_seconds := deadline - time.monotonic()) > 0:
            self._take_events(left_seconds)
        if self._supervisor.process:
            self._supervisor.process.kill()
        self._holdings.hand_back()
        try:
            self._settle()
            self._leases.sign_off()
        except StoreError as error:
            _log.warning("%s. The leases will run out by themselves", error)
