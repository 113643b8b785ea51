"""The process that fires schedules. One loop keeps time and holds the locks; each firing has a thread."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from haloq.api.schedules.firing import carry_out
from haloq.api.schedules.schedule import Outcome, ScheduleState
from haloq.api.schedules.store import Charge, NotInChargeError, Schedules
from haloq.api.wire.errors import HaloqError, NotFoundError, StoreError

TICK_SECONDS = 0.5
POLL_SECONDS = 0.2
RETRY_SECONDS = 5.0
_log = logging.getLogger(__name__)


@dataclass
class _Running:
    charge: Charge
    stop: threading.Event = field(default_factory=threading.Event)
    ended: bool = False


class Scheduler:
    def __init__(self, schedules: Schedules, host: str) -> None:
        self._schedules = schedules
        self._host = host
        self._id = secrets.token_hex(8)
        self._running: dict[str, _Running] = {}
        self._told: dict[str, str] = {}  # the last complaint on each topic

    def run(self, should_stop: Callable[[], bool], only: str | None = None) -> None:
        """With `only`, it carries out the waiting firings of that schedule, and makes none."""
        try:
            while not should_stop():
                try:
                    self._tend(self._schedules.state(only)) if only else self._tick()
                    self._told.pop("", None)
                except StoreError as error:
                    self._complain("", f"{error}. The scheduler goes on trying")
                time.sleep(TICK_SECONDS)
        finally:
            self._hand_over()

    def _tick(self) -> None:
        now = self._schedules.now()
        self._schedules.announce(self._id, self._host, now)
        tended = set()
        for name in self._schedules.names():
            try:
                state = self._schedules.state(name)
                if state.schedule.host in (None, self._host):
                    self._schedules.fire_if_due(state, now)
                    self._tend(state)
                    tended.add(name)
            except NotFoundError:
                continue
            except StoreError:
                raise
            except Exception as error:  # such as a time zone that this machine lacks
                self._complain(name, f"{name}: {error if isinstance(error, HaloqError) else repr(error)}")
        for name in self._running.keys() - tended:
            self._running.pop(name).stop.set()

    def _tend(self, state: ScheduleState) -> None:
        name = state.schedule.name
        running = self._running.get(name)
        if running and running.ended:
            del self._running[name]
            self._schedules.unlock(name, self._id)
        elif running:
            if running.charge.state.id != state.id or not self._schedules.lock(name, self._id):
                running.stop.set()
        elif state.unfinished and self._schedules.lock(name, self._id):
            self._running[name] = running = _Running(Charge(self._schedules, state, self._id))
            threading.Thread(target=self._carry_out, args=[running], daemon=True).start()

    def _carry_out(self, running: _Running) -> None:
        charge = running.charge
        name, firing = charge.state.schedule.name, charge.firing

        def pause(seconds: float = POLL_SECONDS) -> None:
            if running.stop.wait(seconds):
                raise NotInChargeError

        def attempt() -> Outcome | None:
            try:
                outcome = carry_out(charge, pause)
                charge.finish(outcome)
            except NotInChargeError:
                raise
            except Exception as error:  # the other schedules must go on
                problem = str(error) if isinstance(error, HaloqError) else f"{type(error).__name__}: {error}"
                self._complain(name, f"{name}: firing {firing.number} is held up: {problem}")
                with suppress(StoreError):
                    charge.report(problem.encode(errors="backslashreplace").decode())
                return None
            return outcome

        missed = f", and {firing.missed} missed" if firing.missed else ""
        due = charge.state.schedule.timetable.show(firing.due)
        ids = {"schedule": name, "firing": firing.number}
        _log.info("%s: firing %d, due %s%s", name, firing.number, due, missed, extra=ids)
        with suppress(NotInChargeError):
            while not (outcome := attempt()):
                pause(RETRY_SECONDS)
            level = logging.ERROR if outcome.error else logging.INFO
            batch = {"batch_id": outcome.batch_id}
            _log.log(level, "%s: firing %d %s", name, firing.number, outcome, extra=ids | batch)
            self._told.pop(name, None)
        running.ended = True

    def _complain(self, topic: str, text: str) -> None:
        if self._told.get(topic) != text:
            self._told[topic] = text
            _log.warning("%s", text)

    def _hand_over(self) -> None:
        """Batches run on, and the next scheduler collects them."""
        for running in self._running.values():
            running.stop.set()
        with suppress(StoreError):
            for name in self._running:
                self._schedules.unlock(name, self._id)
            self._schedules.announce(self._id, self._host, self._schedules.now(), seconds=-1)
