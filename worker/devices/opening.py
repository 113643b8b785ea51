"""Opens a GPU back end: takes the GPU, checks its kernels once, and probes its memory."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

from haloq.native import BUILD, _gpu
from haloq.native._gpu import GpuBackend
from haloq.worker.devices.arena import probe_arena
from haloq.worker.devices.check.cases import all_cases
from haloq.worker.devices.choice import BackendChoice, Gpu
from haloq.worker.devices.lock import hold_gpu
from haloq.worker.devices.nvidia import NvidiaGpu
from haloq.worker.errors import BackendError
from haloq.worker.files.folders import cache_folder

_log = logging.getLogger(__name__)
_gpu.error_type = BackendError

_RUNTIME_BYTES = 352 * 2**20  # an allowance for the runtime's libraries, queues and signals
_WORKSPACE_BYTES = 128 * 2**20
_CARD_WORKSPACE_BYTES = 320 * 2**20  # a discrete card needs more rows in a launch to be busy
# What the back end holds besides its buffers.
OVERHEAD_BYTES = _WORKSPACE_BYTES + GpuBackend.staging_bytes() + _RUNTIME_BYTES
CARD_OVERHEAD_BYTES = OVERHEAD_BYTES + _CARD_WORKSPACE_BYTES - _WORKSPACE_BYTES

# No launch should take a second. Paging and compaction pause the GPU for some seconds.
_STALL_SECONDS = 60.0


def open_gpu(choice: BackendChoice, exact: bool) -> GpuBackend:
    """Never call this in a process that will fork: the child could not use the GPU."""
    assert choice.gpu
    hold_gpu(choice.gpu)
    try:
        _check_once(choice)
        backend = connect(choice, exact)
        if choice.gpu.discrete:
            return backend
        probe = probe_arena(backend)
    except BackendError as error:
        raise BackendError(f"{error}. Run `haloq doctor`, or use --backend cpu.") from None
    if not probe.direct:
        _log.warning("weights are copied to the GPU, which is slower than reading in place: %s", probe.reason)
    return backend


def connect(choice: BackendChoice, exact: bool) -> GpuBackend:
    """A back end that nothing has checked."""
    assert choice.gpu and choice.runtime
    hold_gpu(choice.gpu)
    path, workspace_bytes = (
        code_object_path(choice.gpu),
        _CARD_WORKSPACE_BYTES if choice.gpu.discrete else _WORKSPACE_BYTES,
    )
    gpu = choice.name, choice.runtime, path.read_bytes(), choice.gpu.address
    return GpuBackend(*gpu, exact, _stall_seconds(), workspace_bytes, hopper_code=path.stem == "sm_90a")


def check_kernels(choice: BackendChoice) -> dict[str, tuple[float, float]]:
    """Each case's error and tolerance. Whether all passed is remembered for this build and driver."""
    results: dict[str, tuple[float, float]] = {}
    for exact in (False, True):
        backend = connect(choice, exact)
        backend.direct_arena = False  # it may not work, and has a probe of its own
        cases = (case for case in all_cases() if case.exact == exact)
        results |= {case.name: (case.error(backend), case.tolerance) for case in cases}
        record = _record_of_passing(choice, backend)
        del backend
    with suppress(OSError):  # without a cache, the check runs at every start
        record.unlink(missing_ok=True)
        if not failures(results):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    return results


def failures(results: dict[str, tuple[float, float]]) -> list[str]:
    return [name for name, (error, tolerance) in results.items() if error > tolerance]


def code_object_path(gpu: Gpu | None = None) -> Path:
    """The kernels for this GPU, or for a Strix Halo. A cubin spares the driver compiling the PTX."""
    folder = Path(_gpu.__file__).parent
    if not isinstance(gpu, NvidiaGpu):
        return folder / "gfx1151.hsaco"
    names = ["sm_90a.cubin", "sm_90a.ptx"] * (gpu.capability == 90) + ["sm_80.cubin", "sm_80.ptx"]
    for name in names:
        if (folder / name).exists():
            return folder / name
    raise BackendError(f"this build has no kernels for NVIDIA: {folder / names[-1]} is missing")


def _check_once(choice: BackendChoice) -> None:
    if os.path.exists(_record_of_passing(choice, connect(choice, exact=False))):  # noqa: PTH110 (never raises)
        return
    _log.info("checking the GPU's kernels against the CPU, once for this build and driver")
    if failed := failures(check_kernels(choice)):
        raise BackendError(f"the GPU fails {len(failed)} of the kernel checks, the first being `{failed[0]}`")


def _record_of_passing(choice: BackendChoice, backend: GpuBackend) -> Path:
    assert choice.gpu
    setup = repr((BUILD, choice.gpu, choice.gpu.driver, choice.runtime, backend.runtime_version)).encode()
    return (
        cache_folder()
        / "gpu-checks-1"
        / hashlib.sha256(code_object_path(choice.gpu).read_bytes() + setup).hexdigest()
    )


def _stall_seconds() -> float:
    text = os.environ.get("HALOQ_GPU_STALL_SECONDS", str(_STALL_SECONDS))
    with suppress(ValueError):
        if 0 < float(text) < float("inf"):
            return float(text)
    raise BackendError(f"HALOQ_GPU_STALL_SECONDS is {text!r}, but must be a positive number of seconds")
