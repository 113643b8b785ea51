"""Keeps an engine child running while one is wanted: loads, watches, restarts and unloads it."""

import logging
import queue
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from haloq.api.wire.errors import HaloqError
from haloq.worker.memory.counters import Counters, EngineInfo
from haloq.worker.service import messages
from haloq.worker.service.children import describe_exit
from haloq.worker.service.engine_process import EngineProcess, Exited
from haloq.worker.service.settings import ServedModel, WorkerSettings

MOST_FAILED_LOADS = 5
LONGEST_PAUSE_SECONDS = 30.0
_UNLOAD_SECONDS = 60.0  # for its checkpoint, after which an engine is ended without
_MEMORY_WAIT_SECONDS = 2.0  # less may just be the gap before a step
# The fields of `Counters` that end with their engine. The others go on over a restart.
_LEVELS = (
    "waiting_jobs",
    "running_sequences",
    "expert_slots",
    "host_expert_slots",
    "loaded_share",
    "ledger_bytes",
)
_log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self,
        settings: WorkerSettings,
        first: EngineProcess | None = None,
        start_engine: Callable[[], EngineProcess] = EngineProcess,
    ) -> None:
        self.settings = settings
        # The engine's events, which must go to `observe`, and whatever else is to wake the same thread.
        self.events: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._first = first  # started ahead, so that its imports overlap ours
        self._start_engine = start_engine
        self.process: EngineProcess | None = None
        self.model = settings.models[0]  # the one that is wanted, or was last
        self.infos: dict[ServedModel, EngineInfo] = {}  # of the latest engine that loaded each
        self.prompts: Mapping[str, tuple[int, int]] = {}
        self.fingerprint: str | None = None  # of the latest engine that has begun to load
        self.ready = False
        self.wanted = True
        self.restarts = 0
        self.heard_at = self.load_seconds = self._began_at = self._admitted_at = 0.0
        self._kill_at: float | None = None  # set while the engine is told to stop
        self._last_word: messages.Failed | None = None
        self._problems: dict[ServedModel, str] = {}
        self._start_at: dict[ServedModel, float] = {}
        self._failed_loads: Counter[ServedModel] = Counter()
        self._earlier, self._latest = asdict(Counters()), Counters()

    @property
    def info(self) -> EngineInfo | None:
        return self.infos.get(self.model)

    @property
    def problem(self) -> str | None:
        several = len(self.settings.models) > 1
        found = [f"{model.names[0]}: {text}" if several else text for model, text in self._problems.items()]
        return ". ".join(found) or None

    @property
    def counters(self) -> dict[str, Any]:
        """Totals over every engine of this worker, and the levels of the present one."""
        return {
            name: value if name in _LEVELS else value + self._earlier[name]
            for name, value in vars(self._latest).items()
        }

    @property
    def has_stepped(self) -> bool:
        return bool(self._latest.sweeps or self._latest.decode_steps)

    @property
    def waits_for_memory(self) -> bool:
        return self.ready and self.heard_at - self._admitted_at > _MEMORY_WAIT_SECONDS

    def next_events(self, wait_seconds: float) -> Iterator[object]:
        """Those that are there, or else the first that comes in time."""
        with suppress(queue.Empty):
            yield self.events.get(timeout=wait_seconds)
            for _ in range(self.events.qsize()):
                yield self.events.get_nowait()

    def tend(self) -> None:
        """Call this often, after the events that were waiting have been observed."""
        now = time.monotonic()
        if self.process is None:
            if self.wanted and self.may_load(self.model):
                # Later loads keep the first one's context, and wait for room rather than shrink it.
                engine = self.model.engine
                engine = replace(engine, context=self.info.context) if self.info else engine
                self.process, self._first = self._first or self._start_engine(), None
                self.process.begin(messages.Load(engine, self.model.names[0]), self.events.put)
                self.heard_at, self._began_at, self._last_word = now, now, None
        elif now - self.heard_at > self.settings.stall_seconds and self.events.empty():
            self._last_word = messages.Failed(
                f"the engine made no progress for {self.settings.stall_seconds:g} seconds"
            )
            self.heard_at = now
            self.process.kill()
        elif self._kill_at and now > self._kill_at:
            self.process.kill()

    def send(self, message: messages.ToEngine) -> None:
        if self.process:
            self.process.send(message)

    def may_load(self, model: ServedModel) -> bool:
        """Not for a while after it has failed to."""
        return time.monotonic() >= self._start_at.get(model, 0.0)

    def load(self, model: ServedModel) -> None:
        """Once the engine of any other model has saved its work and ended."""
        if model != self.model:
            self.unload()
        self.model, self.wanted = model, True

    def unload(self) -> None:
        if self.process and not self._kill_at:
            self._kill_at = time.monotonic() + _UNLOAD_SECONDS
            # One that is not ready has nothing to save, and may be deep in a load.
            self.process.send(messages.Stop()) if self.ready else self.process.kill()
        self.wanted = self.ready = False

    def rest(self) -> None:
        """Unloads for a pause, after which every model gets a new try."""
        self.unload()
        self._problems.clear()
        self._start_at.clear()

    def observe(self, event: messages.FromEngine | Exited) -> str | None:
        """Says why, if the engine has crashed. Raises `HaloqError` if it will never load."""
        self.heard_at = time.monotonic()
        match event:
            case messages.Identified(fingerprint):
                self.fingerprint = fingerprint
            case messages.Ready(info) if not self._kill_at:
                self.infos[self.model], self.ready = info, True
                self.load_seconds, self._admitted_at = self.heard_at - self._began_at, self.heard_at
                self._problems.pop(self.model, None)
                del self._failed_loads[self.model]
                _log.info("ready: context %d, serving %s", info.context, ", ".join(self.model.names))
            case messages.Report(counters):
                self._latest, self.prompts = counters, event.prompts
                if counters.running_sequences or not counters.waiting_jobs:
                    self._admitted_at = self.heard_at
            case messages.Failed():
                self._last_word = event
            case Exited(status):
                return self._after_exit(status)
        return None

    def _after_exit(self, status: int) -> str | None:
        was_ready, self.ready, self.process = self.ready, False, None
        was_told, self._kill_at = self._kill_at is not None, None
        self._earlier, self._latest, self.prompts = self.counters, Counters(), {}
        if status == 0 or was_told:
            return None
        word = self._last_word
        problem = word.message if word else f"the engine ended with {describe_exit(status)}"
        self._problems[self.model] = problem
        if was_ready:
            self.restarts += 1
            _log.warning("%s: starting it again", problem)
            return problem
        self._failed_loads[self.model] += 1
        failures = self._failed_loads[self.model]
        # The first load tells the operator at once. Later, memory or the GPU may be in use for a while.
        refused_at_once = word is not None and not self.infos
        out_of_tries = failures >= MOST_FAILED_LOADS and not (word and word.may_pass)
        if refused_at_once or (out_of_tries and not self.infos.keys() - {self.model}):
            raise HaloqError(self.problem)
        pause_seconds = min(0.25 * 2 ** min(failures, 10), LONGEST_PAUSE_SECONDS)
        self._start_at[self.model] = time.monotonic() + pause_seconds
        _log.warning("cannot load the model, and will try again in %g s: %s", pause_seconds, self.problem)
        return None
