"""Which back end the settings mean on this machine."""

import os
from dataclasses import dataclass
from typing import Literal

from haloq.worker.devices.device import TARGET, AmdGpu, list_gpus, system_path
from haloq.worker.devices.nvidia import NvidiaGpu, load_library, usable_nvidia_gpu
from haloq.worker.devices.runtime import find_runtime
from haloq.worker.errors import BackendError
from haloq.worker.settings import EngineSettings

Gpu = AmdGpu | NvidiaGpu


@dataclass(frozen=True)
class BackendChoice:
    name: Literal["cpu", "hip", "cuda"]
    reason: str
    gpu: Gpu | None = None
    runtime: str | None = None

    @property
    def arithmetic(self) -> str:
        """What decides the bits. NVIDIA's generations differ in their kernels and their tensor cores."""
        return f"cuda {self.gpu.capability}" if isinstance(self.gpu, NvidiaGpu) else self.name


def choose_backend(settings: EngineSettings) -> BackendChoice:
    """It starts neither HIP nor CUDA, and allocates nothing, so any process may call it."""
    if settings.backend == "cpu":
        return BackendChoice("cpu", "--backend cpu was asked for")
    reasons = []
    for name, choose in (("hip", choose_hip), ("cuda", choose_cuda)):
        try:
            if settings.backend in (name, "auto"):
                return choose(settings.gpu)
        except BackendError as error:
            if settings.backend == name:
                raise BackendError(f"--backend {name} cannot be used: {error}. See `haloq doctor`.") from None
            reasons.append(str(error))
    return BackendChoice("cpu", ", and ".join(reasons))


def choose_hip(index: int) -> BackendChoice:
    gpu = usable_gpu(index)
    return BackendChoice("hip", f"GPU {index} is a {TARGET} at {gpu.address}", gpu, usable_runtime())


def choose_cuda(index: int) -> BackendChoice:
    driver, gpu = load_library("libcuda.so.1"), usable_nvidia_gpu(index)
    return BackendChoice("cuda", f"GPU {index} is an {gpu}", gpu, driver)


def usable_gpu(index: int) -> AmdGpu:
    """Only GPUs of our target are counted, so another card in the machine does not shift the index."""
    present = list_gpus()
    ours = [gpu for gpu in present if gpu.target == TARGET]
    if not ours:
        others = ", ".join(gpu.target for gpu in present)
        raise BackendError(f"no {TARGET} GPU (Strix Halo) was found" + (others and f", only {others}"))
    if not 0 <= index < len(ours):
        raise BackendError(f"there is no GPU {index}: --gpu may be from 0 to {len(ours) - 1}")
    for node in (system_path("/dev/kfd"), ours[index].node):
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
    raise BackendError("libamdhip64 was not found (install ROCm 10, or set HALOQ_HIP_LIBRARY)")
