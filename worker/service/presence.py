"""What a worker tells of itself, to `status` and to the metrics."""

import time

from haloq.api.wire.status import Prefill, Worker, WorkerState
from haloq.monitoring.host import MemoryInfo, cgroup_memory, host_memory
from haloq.monitoring.work import Vitals
from haloq.worker.service.batch_tasks import BatchTasks
from haloq.worker.service.in_flight import InFlight
from haloq.worker.service.residency import Residency
from haloq.worker.service.speeds import Speeds
from haloq.worker.service.supervisor import Supervisor

_MEMORY_SECONDS = 2.0
_SILENCE_SECONDS = 10.0


class Presence:
    def __init__(
        self,
        worker_id: str,
        host: str,
        supervisor: Supervisor,
        residency: Residency,
        in_flight: InFlight,
        batch_tasks: BatchTasks,
    ) -> None:
        self._id, self._host, self._started_at = worker_id, host, time.time()
        self._supervisor, self._residency = supervisor, residency
        self._in_flight, self._batch_tasks = in_flight, batch_tasks
        self._speeds = Speeds()
        self._memory, self._measure_at = MemoryInfo(0, 0), 0.0
        self._announced: WorkerState | None = None

    @property
    def has_changed(self) -> bool:
        return self._state() != self._announced

    def announce(self) -> Worker:
        now = time.monotonic()
        self._speeds.note(now, self._supervisor.counters)
        if now >= self._measure_at:
            limits = filter(None, (host_memory(), cgroup_memory()))
            self._memory = min(limits, key=lambda memory: memory.available_bytes)
            self._measure_at = now + _MEMORY_SECONDS
        self._announced = self._state()
        return self._record()

    def prefills(self) -> dict[str, Prefill]:
        return self._speeds.prefills(self._supervisor.prompts)

    def vitals(self) -> Vitals:
        process = self._supervisor.process
        return Vitals(self._record(), process.pid if process else None, self._supervisor.heard_at)

    def _record(self) -> Worker:
        supervisor, info = self._supervisor, self._supervisor.info
        models = supervisor.settings.models
        return Worker(
            id=self._id,
            host=self._host,
            names=[name for model in models for name in model.names],
            models={model.names[0]: list(model.names) for model in models},
            model=supervisor.model.names[0],
            contexts={model.names[0]: each.context for model, each in supervisor.infos.items()},
            batches=sorted(self._in_flight.batch_ids),
            state=self._state(),
            started_at=self._started_at,
            context=info.context if info else None,
            vision=supervisor.model.vision,
            fingerprint=info.fingerprint if info else None,
            backend=f"{info.backend} ({info.backend_reason})" if info else None,
            requests=len(self._in_flight),
            problem=supervisor.problem,
            note=self._note(),
            prompt_tokens_per_second=self._speeds.prompt_tokens_per_second,
            output_tokens_per_second=self._speeds.output_tokens_per_second,
            memory_bytes=self._memory.total_bytes,
            headroom_bytes=self._memory.available_bytes,
            counters=supervisor.counters | {"engine_restarts": supervisor.restarts},
        )

    def _state(self) -> WorkerState:
        supervisor = self._supervisor
        if self._in_flight or any(not task.is_settled for task in self._batch_tasks):
            return "working" if supervisor.process or not supervisor.wanted else "loading"
        if self._residency.pause:
            return "idle" if supervisor.process else "paused"  # so that it means that the memory is free
        if not supervisor.wanted:
            return "unloaded"
        return "idle" if supervisor.ready else "loading"

    def _note(self) -> str | None:
        if self._residency.pause:
            return self._residency.pause
        if self._supervisor.ready and time.monotonic() - self._supervisor.heard_at > _SILENCE_SECONDS:
            return "its engine makes no progress, and is started again if that lasts for --stall-timeout"
        if self._supervisor.waits_for_memory:
            return "waiting for free memory: other programs have taken what its plan counted on"
        return next((task.trouble for task in self._batch_tasks if task.trouble), self._batch_tasks.trouble)
