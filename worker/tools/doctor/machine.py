"""What can be learnt of the machine from files, and of the model's disk by reading it."""

import os
import platform
import re
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np

from haloq.monitoring import host
from haloq.native import BUILD, CpuBackend
from haloq.worker.devices.arena import lockable_bytes, swap_bytes
from haloq.worker.devices.device import AmdGpu
from haloq.worker.devices.nvidia import NvidiaGpu
from haloq.worker.memory.disk import WEIGHT_THREADS, finish, host_buffer, open_reader
from haloq.worker.tools.doctor.finding import Finding
from haloq.worker.units import format_size

_LEAST_KERNEL = (6, 18, 4)
_LARGEST_CARVE_OUT_BYTES = 4 * 2**30
_LEAST_GPU_SHARE = 0.85  # of RAM

_EXPERT_BYTES = 8 * 2**20
_ROW_THREADS = 32
_READ_SECONDS = 1.0
_SLOW_DISK_BYTES_PER_SECOND = 2e9


def check_host() -> Iterator[Finding]:
    yield Finding("haloq", f"{version('haloq')}, build {BUILD[:12]}, Python {platform.python_version()}")
    yield Finding(
        "CPU", f"{len(os.sched_getaffinity(0))} threads, {CpuBackend.instruction_sets()[0]} kernels"
    )
    memory, cgroup = host.host_memory(), host.cgroup_memory()
    limit = f"; the cgroup allows {format_size(cgroup.total_bytes)}" if cgroup else ""
    available = format_size(memory.available_bytes)
    yield Finding("memory", f"{available} of {format_size(memory.total_bytes)} available{limit}")
    if swap := swap_bytes():
        remedy = "swapping slows a run and can pause the GPU: `swapoff -a`, or set vm.swappiness=1"
        yield Finding("swap", format_size(swap), "warn", remedy)
    else:
        yield Finding("swap", "none")


def check_gpu_setup(gpu: AmdGpu) -> Iterator[Finding]:
    if tuple(map(int, re.findall(r"\d+", platform.release())[:3])) < _LEAST_KERNEL:
        yield Finding(
            "driver", gpu.driver, "warn", "AMD asks for Linux 6.18.4 or later, or Ubuntu's backports"
        )
    else:
        yield Finding("driver", gpu.driver)
    if override := os.environ.get("HSA_OVERRIDE_GFX_VERSION"):
        yield Finding("environment", f"HSA_OVERRIDE_GFX_VERSION={override}", "warn", "unset it")
    yield _check_gpu_memory(gpu)
    if gpu.carve_out_bytes > _LARGEST_CARVE_OUT_BYTES:
        remedy = "set the graphics memory to 512 MB in the BIOS: haloq uses system RAM"
        yield Finding("BIOS", f"{format_size(gpu.carve_out_bytes)} is set aside for graphics", "warn", remedy)
    lockable = lockable_bytes()
    text = "unlimited" if lockable is None else format_size(lockable)
    if lockable is not None and swap_bytes():
        remedy = "`ulimit -l unlimited`, LimitMEMLOCK=infinity or --ulimit memlock=-1; or turn swap off"
        yield Finding("locked memory", f"{text}, so experts are copied to the GPU", "warn", remedy)
    else:
        yield Finding("locked memory", text if lockable is None else f"{text}, which is enough without swap")


def check_nvidia_setup(gpu: NvidiaGpu) -> Iterator[Finding]:
    yield Finding("GPU", f"{gpu}, {gpu.address}")
    yield Finding("driver", f"NVIDIA {gpu.driver}")
    if gpu.memory_limit_bytes is None:
        yield Finding("GPU memory", "shared with the CPU, so the plan has one pool")
        return
    text = f"{format_size(gpu.memory_limit_bytes)} of its own, {format_size(gpu.memory_used_bytes)} in use"
    if gpu.memory_used_bytes > (1 - _LEAST_GPU_SHARE) * gpu.memory_limit_bytes:
        yield Finding("GPU memory", text, "warn", "stop other programs on this GPU: `nvidia-smi` lists them")
    else:
        yield Finding("GPU memory", text)


def _check_gpu_memory(gpu: AmdGpu) -> Finding:
    limit, ram = gpu.memory_limit_bytes, host.host_memory().total_bytes
    if limit is None:
        return Finding(
            "GPU memory", "the driver gives no limit", "warn", "mount /sys, so that the plan can use it"
        )
    text = f"{format_size(limit)} allowed, {format_size(gpu.memory_used_bytes)} in use"
    if limit >= _LEAST_GPU_SHARE * ram:
        return Finding("GPU memory", text)
    pages = int(0.96 * ram) // 4096
    return Finding("GPU memory", text, "warn", f"add ttm.pages_limit={pages} to the kernel's command line")


def check_disk(model: Path) -> Iterator[Finding]:
    size = min(_EXPERT_BYTES, model.stat().st_size)
    rate = size * _reads_per_second(model, size, 2 * WEIGHT_THREADS, WEIGHT_THREADS)
    rows = _reads_per_second(model, min(264, size), 4096, _ROW_THREADS)
    text = f"{rate / 1e9:.1f} GB/s in large reads, {rows:,.0f} small reads a second"
    if not open_reader([model], 1).direct:
        remedy = "this file system has no direct reads: put the model on ext4 or XFS"
        yield Finding("model's disk", text, "warn", remedy)
    elif rate < _SLOW_DISK_BYTES_PER_SECOND:
        yield Finding("model's disk", text, "warn", "a model larger than memory needs a fast NVMe disk")
    else:
        yield Finding("model's disk", f"{text}, direct")


def _reads_per_second(path: Path, nbytes: int, at_once: int, threads: int) -> float:
    reader, random = open_reader([path], threads), np.random.default_rng()
    in_place = nbytes % 4096 == 0
    buffer, spans = host_buffer(at_once * nbytes), np.zeros((at_once, 4), np.int64)
    spans[:, 2], spans[:, 3] = nbytes, np.arange(at_once) * nbytes
    start, done = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _READ_SECONDS or not done:
        spans[:, 1] = random.integers(path.stat().st_size // nbytes, size=at_once) * nbytes
        finish(reader.start(spans, buffer.ctypes.data, buffer, in_place))
        done += at_once
    return done / seconds
