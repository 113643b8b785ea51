"""The metrics of a worker's machine: how near it is to running out of memory, its disk and its GPU."""

import shutil
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from haloq.monitoring import host, sensors
from haloq.monitoring.families import Metrics, counter, gauge
from haloq.monitoring.sampler import Sampler
from haloq.monitoring.sensors import GpuSensors

# Reading the mark does not reset it, so any number of scrapers see a dip, if they come this often.
LOW_WATER_SECONDS = 120.0


class HeadroomMetrics(Sampler):
    every_seconds = 0.1

    def __init__(
        self,
        root: Path,
        gpu_memory: Callable[[], host.MemoryInfo | None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`gpu_memory` gives None while the engine uses no GPU."""
        super().__init__()
        self._root, self._gpu_memory, self._clock = root, gpu_memory, clock
        self._lows: deque[tuple[float, int]] = deque()  # time and bytes, both rising

    def read(self) -> Metrics:
        readings = {
            "host": host.host_memory(self._root),
            "cgroup": host.cgroup_memory(self._root),
            "gpu": self._gpu_memory(),
        }
        available = {limit: memory.available_bytes for limit, memory in readings.items() if memory}
        totals = {limit: memory.total_bytes for limit, memory in readings.items() if memory}
        headroom = min(available.values())
        yield gauge("haloq_memory_headroom_bytes", "Memory left under the nearest limit.", headroom)
        yield gauge(
            "haloq_memory_headroom_low_water_bytes",
            f"The least headroom of the last {LOW_WATER_SECONDS:g} seconds.",
            self._low_water(headroom),
        )
        yield gauge("haloq_memory_available_bytes", "Memory left under each limit.", available, "limit")
        yield gauge("haloq_memory_limit_bytes", "The size of each limit.", totals, "limit")

    def _low_water(self, headroom_bytes: int) -> int:
        now, lows = self._clock(), self._lows
        while lows and lows[-1][1] >= headroom_bytes:
            lows.pop()
        lows.append((now, headroom_bytes))
        while lows[0][0] < now - LOW_WATER_SECONDS:
            lows.popleft()
        return lows[0][1]


class MachineMetrics(Sampler):
    def __init__(self, root: Path, home: Path, engine_pid: Callable[[], int | None]) -> None:
        super().__init__()
        self._root, self._home, self._engine_pid = root, home, engine_pid
        self._swap_out = sensors.SwapOut(root)

    def read(self) -> Metrics:
        root, pid = self._root, self._engine_pid()
        engine = host.process_memory(pid, root) if pid else host.ProcessMemory(0, 0)
        waited = {resource: host.pressure_seconds(resource, root) for resource in ("memory", "io", "cpu")}
        disk = shutil.disk_usage(next(path for path in (self._home, *self._home.parents) if path.exists()))
        yield counter("haloq_swap_out_bytes_total", "By the whole machine.", self._swap_out.read(), "device")
        yield gauge("haloq_engine_swapped_bytes", "The engine's own memory in swap.", engine.swapped_bytes)
        yield gauge("haloq_engine_resident_bytes", "Without the GPU's buffers.", engine.resident_bytes)
        yield counter("haloq_pressure_seconds_total", "Time in which some task waited.", waited, "resource")
        yield counter("haloq_oom_kills_total", "Kills for want of memory.", sensors.oom_kills(root), "scope")
        yield gauge("haloq_disk_available_bytes", "Room on the disk of HALOQ_HOME.", disk.free)
        yield gauge("haloq_disk_size_bytes", "The size of that disk.", disk.total)


class Gpu(Protocol):
    @property
    def memory_limit_bytes(self) -> int | None: ...
    @property
    def memory_used_bytes(self) -> int: ...
    def sensors(self) -> GpuSensors: ...


class GpuMetrics(Sampler):
    """Apart from the others, because a GPU that hangs can block its sensors."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu

    def read(self) -> Metrics:
        gpu, size = self._gpu.sensors(), self._gpu.memory_limit_bytes
        yield gauge("haloq_gpu_memory_size_bytes", "What the GPU's driver can give out.", size)
        yield gauge("haloq_gpu_memory_used_bytes", "By all programs.", size and self._gpu.memory_used_bytes)
        yield gauge("haloq_gpu_busy_ratio", "The GPU's use. A hung GPU can look busy.", gpu.busy_share)
        yield gauge("haloq_gpu_temperature_celsius", "The GPU's temperature.", gpu.celsius)
        yield gauge("haloq_gpu_power_watts", "A card's power, or a Strix Halo's with its CPU.", gpu.watts)
