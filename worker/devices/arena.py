"""Whether the GPU can read weights in the host's own memory, where the disk puts them."""

import ctypes
import re
import resource
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from haloq.monitoring.host import host_memory
from haloq.native import Tensor
from haloq.native._gpu import GpuBackend
from haloq.worker.devices.device import system_path
from haloq.worker.errors import BackendError

_CACHED_BYTES = 2**18  # stays in the GPU's caches, where a stale copy would be
_TIMED_BYTES = 2**27  # does not
_TARGET_BYTES = 2**20
# A runtime that ignores the request for cached memory reads at about a quarter of the rate, and one
# that honours it at nearly all of it.
_LEAST_SHARE_OF_RATE = 0.6
_CAP_IPC_LOCK = 14


@dataclass(frozen=True)
class Probe:
    direct: bool
    reason: str


def probe_arena(backend: GpuBackend) -> Probe:
    """Also sets the back end to use what was found."""
    backend.direct_arena = True
    probe = _probe(backend)
    backend.direct_arena = probe.direct
    return probe


def swap_bytes() -> int:
    """zram counts: pages that move to it pause the GPU just the same."""
    try:
        return 1024 * sum(
            int(line.split()[2]) for line in system_path("/proc/swaps").read_text().splitlines()[1:]
        )
    except OSError:
        return 0


def lockable_bytes() -> int | None:
    """None if there is no limit."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    capabilities = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    # Inside a user namespace the capability does not lift the limit.
    outermost = Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
    privileged = outermost and capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1
    unlimited = privileged or limit == resource.RLIM_INFINITY or limit >= host_memory().total_bytes
    return None if unlimited else limit


def _probe(backend: GpuBackend) -> Probe:
    if swap_bytes() and lockable_bytes() is not None:
        return Probe(False, "there is swap, and locked memory is limited (ulimit -l)")
    target, other = backend.allocate(_TARGET_BYTES), backend.allocate(_TIMED_BYTES)
    try:
        arena = backend.allocate_arena(_TIMED_BYTES)
    except BackendError:
        return Probe(False, "the runtime does not register host memory")
    if not all(_shows_what_was_written(backend, arena, target, seed) for seed in range(3)):
        return Probe(False, "the GPU does not see what the host writes to registered memory")
    own_rate, rate = _read_rate(backend, target, other), _read_rate(backend, target, arena)
    rates = f"the GPU reads it at {rate / 1e9:.0f} GB/s, and its own at {own_rate / 1e9:.0f}"
    if rate < _LEAST_SHARE_OF_RATE * own_rate:
        return Probe(False, f"registered memory is slow: {rates}")
    return Probe(True, f"registered memory works: {rates}")


def _shows_what_was_written(backend: GpuBackend, arena: Tensor, target: Tensor, seed: int) -> bool:
    arena, target = (tensor.view(tensor.type, 1, _CACHED_BYTES) for tensor in (arena, target))
    written = np.random.default_rng(seed).bytes(_CACHED_BYTES)
    ctypes.memmove(arena.host_address, written, _CACHED_BYTES)
    backend.copy([(target, arena)])
    return backend.download(target).tobytes() == written


def _read_rate(backend: GpuBackend, target: Tensor, source: Tensor) -> float:
    """Every part goes to one target, which stays in the GPU's cache. So memory is only read."""
    parts = source.reshape(target.nbytes)
    copies = [(target, parts.slice(row, row + 1)) for row in range(parts.rows)]
    seconds = []
    for _ in range(2):
        backend.start_timer()
        backend.copy(copies)
        seconds.append(backend.stop_timer())
    return source.nbytes / min(seconds)
