"""Keeps an engine child running while one is wanted: loads, watches, restarts and unloads it."""

import logging
import queue
import time
from dataclasses import asdict, replace
from typing import Any

from haloq.api.wire.errors import HaloqError
from haloq.worker.memory.counters import Counters, EngineInfo
from haloq.worker.service import messages
from haloq.worker.service.children import describe_exit
from haloq.worker.service.engine_process import EngineEvent, EngineProcess, Exited
from haloq.worker.service.settings import WorkerSettings

MOST_FAILED_LOADS = 5
LONGEST_PAUSE_SECONDS = 30.0
# The fields of `Counters` that end with their engine. The others go on over a restart.
_LEVELS = ("waiting_jobs", "running_sequences", "expert_slots", "ledger_bytes")
_log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, settings: WorkerSettings, first: EngineProcess | None = None) -> None:
        self.settings = settings
        # The main thread must give each to `observe`. None only wakes that thread.
        self.events: queue.SimpleQueue[EngineEvent | None] = queue.SimpleQueue()
        self._first = first  # started ahead, so that its imports overlap ours
        self.process: EngineProcess | None = None
        self.info: EngineInfo | None = None  # of the latest engine that loaded
        self.ready = False
        self.wanted = True
        self.problem: str | None = None
        self.restarts = 0
        self._last_word: messages.Failed | None = None
        self.heard_at = self._start_at = 0.0
        self._failed_loads = 0
        self._earlier, self._latest = asdict(Counters()), Counters()

    @property
    def counters(self) -> dict[str, Any]:
        """Totals over every engine of this worker, and the levels of the present one."""
        return {
            name: value if name in _LEVELS else value + self._earlier[name]
            for name, value in vars(self._latest).items()
        }

    def tend(self) -> None:
        """Call this often, after the events that were waiting have been observed."""
        now = time.monotonic()
        if self.process is None:
            if self.wanted and now >= self._start_at:
                # Later loads keep the first one's context, and wait for room rather than shrink it.
                engine = self.settings.engine
                engine = replace(engine, context=self.info.context) if self.info else engine
                load = messages.Load(engine, self.settings.names[0])
                self.process, self._first = self._first or EngineProcess(), None
                self.process.begin(load, self.events.put)
                self.heard_at, self._last_word = now, None
        elif now - self.heard_at > self.settings.stall_seconds:
            self._last_word = messages.Failed(
                f"the engine made no progress for {self.settings.stall_seconds:g} seconds"
            )
            self.heard_at = now
            self.process.kill()

    def send(self, message: messages.ToEngine) -> None:
        if self.process:
            self.process.send(message)

    def unload(self) -> None:
        self.wanted = self.ready = False
        self.send(messages.Stop())

    def observe(self, event: EngineEvent) -> str | None:
        """Says why, if the engine has crashed. Raises `HaloqError` if it will never load."""
        self.heard_at = time.monotonic()
        match event:
            case messages.Ready(info):
                self.info, self.ready, self.problem, self._failed_loads = info, self.wanted, None, 0
                _log.info("ready: context %d, serving %s", info.context, ", ".join(self.settings.names))
            case messages.Report(counters) if counters:
                self._latest = counters
            case messages.Failed():
                self._last_word = event
            case Exited(status):
                return self._after_exit(status)
        return None

    def _after_exit(self, status: int) -> str | None:
        was_ready, self.ready, self.process = self.ready, False, None
        self._earlier, self._latest = self.counters, Counters()
        if status == 0 or not self.wanted:
            return None
        word = self._last_word
        self.problem = word.message if word else f"the engine ended with {describe_exit(status)}"
        if was_ready:
            self.restarts += 1
            _log.warning("%s: starting it again", self.problem)
            return self.problem
        self._failed_loads += 1
        # The first load tells the operator at once. Later, memory or the GPU may be in use for a while.
        refused_at_once = word is not None and self.info is None
        out_of_tries = self._failed_loads >= MOST_FAILED_LOADS and not (word and word.may_pass)
        if refused_at_once or out_of_tries:
            raise HaloqError(self.problem)
        pause_seconds = min(0.25 * 2 ** min(self._failed_loads, 10), LONGEST_PAUSE_SECONDS)
        self._start_at = time.monotonic() + pause_seconds
        _log.warning("cannot load the model, and will try again in %g s: %s", pause_seconds, self.problem)
        return None
