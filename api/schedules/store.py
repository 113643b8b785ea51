"""Schedules in Redis. Any number of schedulers and users may act on them at once."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from haloq.api.schedules.schedule import Firing, Outcome, Schedule, ScheduleState, ScheduleTotals
from haloq.api.store.batches import Batches
from haloq.api.store.connection import Connection
from haloq.api.wire.errors import HaloqError, NotFoundError

LOCK_SECONDS = 10.0  # a killed scheduler's firing waits this long for another
# A clock that goes back by more was wrong before, and the schedule must not wait for it to catch up.
CLOCK_CORRECTION_SECONDS = 3 * 3600
_MOST_MISSED = 100_000  # are counted
_NAME = re.compile(r"\w[\w.-]{0,63}")  # it goes into keys and file names


class NotInChargeError(HaloqError):
    """The schedule was removed, or another scheduler has taken its firing over."""


class Schedules:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def now(self) -> float:
        with self.connection.commands() as redis:
            seconds, microseconds = redis.time()
        return float(seconds + microseconds / 1e6)

    def save(self, schedule: Schedule) -> bool:
        """Says whether it is new. One that is replaced keeps its firings and its history of files."""
        if not _NAME.fullmatch(schedule.name):
            raise HaloqError(f"the name {schedule.name[:80]!r} must be 1 to 64 letters, digits, _ . or -")
        with suppress(NotFoundError):
            schedule = replace(schedule, format_1_recipe=self.state(schedule.name).schedule.format_1_recipe)
        times = {"timetable": _timetable(schedule), "next_due": next(schedule.timetable.after(self.now()))}
        stored = [schedule.stored().encode()]
        return bool(self.act(schedule.name, "save", stored, id=secrets.token_hex(8), **times))

    def remove(self, name: str) -> None:
        """Cancels the batch of a running firing."""
        state, batches = self.state(name), Batches(self.connection)
        self.act(name, "remove")
        for firing in state.unfinished:
            if batch_id := batches.find(state.batch_key(firing)):
                batches.stop(batch_id, "cancelled")

    def state(self, name: str) -> ScheduleState:
        if not _NAME.fullmatch(name):
            raise _not_found(name)
        flat, unfinished, finished = self.act(name, "state")
        fields = dict(zip(flat[::2], flat[1::2], strict=True))
        if not fields:
            raise _not_found(name)
        return ScheduleState(
            Schedule.of_stored(fields[b"schedule"]),
            fields[b"id"].decode(),
            int(fields[b"next_due"]),
            float(fields[b"next_due_set_at"]),
            [Firing.of_stored(firing) for firing in unfinished],
            [Firing.of_stored(firing) for firing in finished],
            fields.get(b"problem", b"").decode() or None,
        )

    def names(self) -> list[str]:
        with self.connection.commands() as redis:
            return sorted(name.decode() for name in redis.smembers("haloq:schedules"))

    def fire_if_due(self, state: ScheduleState, now: float) -> None:
        """All the due times that have passed make one firing."""
        timetable = state.schedule.timetable
        firing: dict[str, Any] = {}
        if now >= state.next_due:
            firing = {"due": state.next_due, "missed": 0}
            for due in timetable.after(state.next_due):
                if due > now or firing["missed"] == _MOST_MISSED:
                    break
                firing = {"due": due, "missed": firing["missed"] + 1}
        elif now > state.next_due_set_at - CLOCK_CORRECTION_SECONDS:
            return
        seen: dict[str, Any] = {"seen": state.next_due, "timetable": _timetable(state.schedule)}
        self.act(
            state.schedule.name, "advance", now=now, next_due=next(timetable.after(now)), **seen | firing
        )

    def run_now(self, name: str, everything: bool = False) -> int:
        """Returns the number of the firing. With `everything`, no file counts as done."""
        number: int | None = self.act(self.state(name).schedule.name, "run_now", everything=everything)
        if number is None:
            raise _not_found(name)
        return number

    def lock(self, name: str, scheduler: str) -> bool:
        return bool(self.act(name, "lock", scheduler=scheduler, milliseconds=int(LOCK_SECONDS * 1000)))

    def unlock(self, name: str, scheduler: str) -> None:
        self.act(name, "unlock", scheduler=scheduler)

    def announce(self, scheduler: str, host: str, now: float, seconds: float = LOCK_SECONDS) -> None:
        """The scheduler counts as running for so long."""
        self.act(f"{scheduler} {host}", "announce", ends_at=now + seconds)

    def has_scheduler(self, schedule: Schedule) -> bool:
        now = self.now()
        with self.connection.commands() as redis:
            running = redis.zrangebyscore("haloq:schedulers", now, "+inf")
        return any(schedule.host in (None, each.decode().partition(" ")[2]) for each in running)

    def totals(self) -> ScheduleTotals:
        names, now = self.names(), self.now()
        with self.connection.commands() as redis:
            counts = redis.hmget("haloq:schedule_totals", ["firings", "missed", "failed"])
            due_times = [float(redis.hget(_key(name), "next_due") or now) for name in names]
        firings, missed, failed = (int(count or 0) for count in counts)
        overdue_seconds = now - min([now, *due_times])
        return ScheduleTotals(firings, missed, failed, overdue_seconds)

    def act(self, name: str, action: str, values: Sequence[bytes] = (), **arguments: Any) -> Any:
        return self.connection.run("schedule", values, action=action, name=name, **arguments)


@dataclass(frozen=True)
class Charge:
    """One scheduler's hold on one firing. Without it, each write raises `NotInChargeError`."""

    schedules: Schedules
    state: ScheduleState
    scheduler: str

    @property
    def firing(self) -> Firing:
        return self.state.unfinished[0]

    def keeps_another_waiting(self) -> bool:
        with self.schedules.connection.commands() as redis:
            return bool(redis.llen(_key(self.state.schedule.name, "unfinished")) > 1)

    def done_versions(self) -> dict[str, str]:
        """What is remembered of every file or row that was ever taken."""
        with self.schedules.connection.commands() as redis:
            pairs = redis.hscan_iter(_key(self.state.schedule.name, "done"), count=5000)
            return {key.decode(): version.decode() for key, version in pairs}

    def stored_plan(self) -> bytes | None:
        with self.schedules.connection.commands() as redis:
            plan: bytes | None = redis.get(_key(self.state.schedule.name, "plan"))
        return plan

    def keep_plan(self, plan: bytes) -> bytes:
        """Returns the plan that counts, which is the first."""
        return bytes(self._write("plan", [plan]))

    def report(self, problem: str | None) -> None:
        self._write("report", problem=problem or "")

    def mark_done(self, versions: Mapping[str, str]) -> None:
        self._write("mark_done", versions=versions)

    def finish(self, outcome: Outcome) -> None:
        self._write("finish", [json.dumps(asdict(outcome)).encode()])

    def _write(self, action: str, values: Sequence[bytes] = (), **arguments: Any) -> Any:
        hold = {"scheduler": self.scheduler, "id": self.state.id, "number": self.firing.number}
        reply = self.schedules.act(self.state.schedule.name, action, values, **hold, **arguments)
        if reply is None:
            raise NotInChargeError
        return reply


def _key(name: str, part: str | None = None) -> str:
    return f"haloq:schedule:{name}" + (f":{part}" if part else "")


def _timetable(schedule: Schedule) -> str:
    return f"{schedule.timetable.cron} {schedule.timetable.timezone}"


def _not_found(name: str) -> NotFoundError:
    return NotFoundError(f"there is no schedule {name[:80]!r}: see `haloq schedule list`")
