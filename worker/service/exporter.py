"""Puts together a worker's metrics and health."""

import os
from contextlib import suppress
from pathlib import Path

from haloq.monitoring import host
from haloq.monitoring.backlog import BacklogMetrics
from haloq.monitoring.machine import GpuMetrics, HeadroomMetrics, MachineMetrics
from haloq.monitoring.routes import Routes
from haloq.monitoring.work import WorkMetrics
from haloq.worker.devices.choice import Gpu
from haloq.worker.devices.device import TARGET, list_gpus
from haloq.worker.devices.nvidia import list_nvidia_gpus
from haloq.worker.errors import BackendError
from haloq.worker.files.folders import home_folder
from haloq.worker.service.settings import WorkerSettings


def worker_routes(settings: WorkerSettings, work: WorkMetrics) -> Routes:
    """Also starts the readings. HALOQ_METRICS_ROOT names a tree that stands in for /proc and /sys."""
    root = Path(os.environ.get("HALOQ_METRICS_ROOT") or host.ROOT)
    gpu = _watched_gpu(settings)

    def gpu_memory() -> host.MemoryInfo | None:
        """As a limit on RAM, which a discrete GPU's own memory is not."""
        in_use = (work.vitals.worker.backend or "").startswith("hip")
        limit_bytes = gpu.memory_limit_bytes if gpu and in_use else None
        return (
            host.MemoryInfo(limit_bytes, max(limit_bytes - gpu.memory_used_bytes, 0))
            if gpu and limit_bytes
            else None
        )

    backlog = BacklogMetrics(settings.redis_url)
    samplers = [
        backlog,
        HeadroomMetrics(root, gpu_memory),
        MachineMetrics(root, home_folder(), lambda: work.vitals.engine_pid),
    ]
    if gpu:
        samplers.append(GpuMetrics(gpu))
    for sampler in samplers:
        sampler.start()
    return Routes([work, *samplers], work.why_unhealthy, lambda: work.why_unready() or backlog.problem)


def _watched_gpu(settings: WorkerSettings) -> Gpu | None:
    gpus: list[Gpu] = [
        gpu for gpu in list_gpus() if gpu.target == TARGET and settings.engine.backend != "cuda"
    ]
    with suppress(BackendError):
        gpus = gpus or [*list_nvidia_gpus()]
    return dict(enumerate(gpus)).get(settings.engine.gpu)
