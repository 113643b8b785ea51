"""Which back end the settings mean on this machine."""

import os
from dataclasses import dataclass
from typing import Literal

from haloq.worker.devices.device import TARGET, Gpu, list_gpus, system_path
from haloq.worker.devices.runtime import find_runtime
from haloq.worker.errors import BackendError
from haloq.worker.settings import EngineSettings


@dataclass(frozen=True)
class BackendChoice:
    name: Literal["cpu", "hip"]
    reason: str
    gpu: Gpu | None = None
    runtime: str | None = None


def choose_backend(settings: EngineSettings) -> BackendChoice:
    """Reads files only: it neither initialises HIP nor allocates, so any process may call it."""
    if settings.backend == "cpu":
        return BackendChoice("cpu", "--backend cpu was asked for")
    try:
        gpu, runtime = usable_gpu(settings.gpu), usable_runtime()
    except BackendError as error:
        if settings.backend == "hip":
            raise BackendError(f"--backend hip cannot be used: {error}. See `haloq doctor`.") from None
        return BackendChoice("cpu", str(error))
    return BackendChoice("hip", f"GPU {settings.gpu} is a {TARGET} at {gpu.pci_address}", gpu, runtime)


def usable_gpu(index: int) -> Gpu:
    """Only GPUs of our target are counted, so another card in the machine does not shift the index."""
    present = list_gpus()
    ours = [gpu for gpu in present if gpu.target == TARGET]
    if not ours:
        others = ", ".join(gpu.target for gpu in present)
        raise BackendError(f"no {TARGET} GPU (Strix Halo) was found" + (others and f", only {others}"))
    if not 0 <= index < len(ours):
        raise BackendError(f"there is no GPU {index}: --gpu may be from 0 to {len(ours) - 1}")
    for node in (system_path("/dev/kfd"), ours[index].render_node):
        if not node.exists():
            raise BackendError(f"{node} is missing (a container needs --device /dev/kfd --device /dev/dri)")
        if not os.access(node, os.R_OK | os.W_OK):
            raise BackendError(f"this user may not open {node} (join the render and video groups)")
    return ours[index]


def usable_runtime() -> str:
    if runtime := find_runtime():
        return runtime
    if chosen := os.environ.get("HALOQ_HIP_LIBRARY"):
        raise BackendError(f"HALOQ_HIP_LIBRARY names {chosen}, which is not a file")
    raise BackendError("libamdhip64 was not found (install ROCm 7.2 or later, or set HALOQ_HIP_LIBRARY)")
