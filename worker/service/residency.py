"""Decides which model a worker has loaded, if any: by the work that waits, by pauses and by its hours."""

import logging
import math
import time
from collections.abc import Iterable, Mapping
from datetime import datetime

from haloq.api.store.connection import Connection
from haloq.api.store.leases import Leases, live_workers
from haloq.worker.service.rotation import Rotation
from haloq.worker.service.settings import ServedModel
from haloq.worker.service.supervisor import Supervisor

_ANY_CONTEXT = 2**31  # until a model has been loaded once
_log = logging.getLogger(__name__)


class Residency:
    def __init__(
        self, supervisor: Supervisor, connection: Connection, leases: Mapping[ServedModel, Leases]
    ) -> None:
        self.pause: str | None = None  # why no model may be loaded
        self.next_model: ServedModel | None = None  # it follows when the requests in hand are finished
        self._supervisor, self._settings = supervisor, supervisor.settings
        self._connection, self._leases = connection, leases
        self._rotation = Rotation(self._settings.swap_seconds)
        self._busy_at = time.monotonic()
        self._hours_begin_at = 0.0

    def note_load(self) -> None:
        self._busy_at = time.monotonic()
        self._rotation.note_load(self._busy_at, self._supervisor.load_seconds)

    def tend(self, paused_until: float | None, priority: int | None) -> None:
        """Takes the end of the operator's pause, and the highest priority in hand. It needs no Redis."""
        now, supervisor = time.monotonic(), self._supervisor
        patience_seconds = self._settings.idle_unload_seconds
        if (pause := self._why_paused(paused_until)) != self.pause:
            self.pause, self.next_model = pause, None
            _log.info("%s", pause or "resumed")
            if pause:
                supervisor.rest()
            elif patience_seconds is None:
                supervisor.load(supervisor.model)
        if priority is not None:
            self._busy_at = now
            self._rotation.note_work(now, priority)
        elif supervisor.ready and patience_seconds is not None and now - self._busy_at > patience_seconds:
            _log.info("no work: unloading the model")
            supervisor.unload()

    def look(self, priority: int | None) -> None:
        """Asks Redis what waits, and loads or swaps for it."""
        supervisor, models = self._supervisor, self._settings.models
        if self.pause or (supervisor.wanted and len(models) == 1):
            return
        at = models.index(supervisor.model)
        in_turn = models[at:] + models[:at]
        if supervisor.process is None:
            if waiting := self._waiting(filter(supervisor.may_load, in_turn)):
                supervisor.load(max(waiting, key=waiting.__getitem__))
        elif supervisor.ready:
            self._consider_swap(self._waiting(filter(supervisor.may_load, in_turn)), priority)

    def _consider_swap(self, waiting: dict[ServedModel, int], in_hand: int | None) -> None:
        supervisor = self._supervisor
        own = max(
            (each for each in (waiting.pop(supervisor.model, None), in_hand) if each is not None),
            default=None,
        )
        if waiting and own is not None:
            elsewhere = {worker.model for worker in live_workers(self._connection) if worker.has_model}
            waiting = {model: each for model, each in waiting.items() if model.names[0] not in elsewhere}
        swap = self._rotation.next_swap(time.monotonic(), own, waiting)
        # Work is broken off only if some of it is saved, or it might never end.
        may_break_off = supervisor.model.engine.checkpoint_folder and supervisor.has_stepped
        self.next_model = swap.model if swap else None
        if swap and (in_hand is None or (swap.at_once and may_break_off)):
            _log.info("swapping %s for %s", supervisor.model.names[0], swap.model.names[0])
            supervisor.load(swap.model)
            self.next_model = None

    def _waiting(self, models: Iterable[ServedModel]) -> dict[ServedModel, int]:
        """The highest priority of each model that has work."""
        found = {}
        for model in models:
            info = self._supervisor.infos.get(model)
            if batch := self._leases[model].next_batch(info.context if info else _ANY_CONTEXT):
                found[model] = batch.priority
        return found

    def _why_paused(self, paused_until: float | None) -> str | None:
        now, hours = time.time(), self._settings.hours
        if paused_until == math.inf:
            return "paused until `haloq resume`"
        if paused_until:
            end = datetime.fromtimestamp(paused_until).astimezone()
            return f"paused until {end:%a %d %b %H:%M %Z}, or `haloq resume`"
        if not hours or hours.include(now):
            return None
        if self._hours_begin_at <= now:
            self._hours_begin_at = hours.next_start(now)
        begin = datetime.fromtimestamp(self._hours_begin_at, hours.zone)
        return f"paused until its working hours begin, on {begin:%a %H:%M %Z}"
