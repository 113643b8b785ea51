"""The limits that an engine runs under, at one moment."""

from dataclasses import dataclass, replace
from pathlib import Path

from haloq.monitoring import host
from haloq.worker.devices.choice import Gpu


@dataclass(frozen=True)
class Reading:
    """Bytes that are still available under each limit. None: there is no such limit."""

    host_bytes: int
    cgroup_bytes: int | None = None
    gpu_bytes: int | None = None
    on_gpu: bool = False
    own_bytes: int = 0  # what the engine's process holds already, and the host and cgroup have counted
    discrete: bool = False  # the GPU's memory is its own, so there are two pools

    def capped(self, memory_bytes: int | None, gpu_bytes: int | None) -> "Reading":
        """With no more available than this."""
        reading = self
        if memory_bytes is not None:
            reading = replace(reading, host_bytes=min(self.host_bytes, memory_bytes - self.own_bytes))
        if gpu_bytes is not None and self.on_gpu:
            most = gpu_bytes if self.gpu_bytes is None else self.gpu_bytes
            reading = replace(reading, gpu_bytes=min(most, gpu_bytes))
        return reading


def read_memory(gpu: Gpu | None = None, root: Path = host.ROOT) -> Reading:
    cgroup = host.cgroup_memory(root)
    gpu_limit = gpu.memory_limit_bytes if gpu else None
    return Reading(
        host_bytes=host.host_memory(root).available_bytes,
        cgroup_bytes=cgroup.available_bytes if cgroup else None,
        gpu_bytes=gpu_limit - gpu.memory_used_bytes if gpu and gpu_limit else None,
        on_gpu=gpu is not None,
        own_bytes=host.process_memory(root=root).resident_bytes,
        discrete=gpu is not None and gpu.discrete,
    )
