"""What NVML says about NVIDIA's GPUs. Nothing here starts CUDA, so any process may ask."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from haloq.monitoring.sensors import GpuSensors
from haloq.worker.devices.device import system_path
from haloq.worker.errors import BackendError

LEAST_CAPABILITY = 80
_REMEDY = "install NVIDIA's driver; a container needs --gpus all"


@dataclass(frozen=True)
class NvidiaGpu:
    model: str
    address: str  # its UUID
    capability: int  # 90 for 9.0
    index: int  # NVML's
    minor: int | None  # of its device file
    driver: str
    memory_limit_bytes: int | None  # None if it shares the host's RAM, as in a DGX Spark

    @property
    def discrete(self) -> bool:
        return self.memory_limit_bytes is not None

    @property
    def node(self) -> Path | None:
        return None if self.minor is None else system_path(f"/dev/nvidia{self.minor}")

    @property
    def memory_used_bytes(self) -> int:
        """What all processes and the driver hold now."""
        if self.memory_limit_bytes is None:
            return 0
        with _asking() as nvml:
            return self.memory_limit_bytes - int(nvml.nvmlDeviceGetMemoryInfo(self._handle()).free)

    def sensors(self) -> GpuSensors:
        with _asking() as nvml:
            handle = self._handle()
            use = _if_supported(nvml, nvml.nvmlDeviceGetUtilizationRates, handle)
            celsius = _if_supported(nvml, nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU)
            milliwatts = _if_supported(nvml, nvml.nvmlDeviceGetPowerUsage, handle)
        return GpuSensors(use.gpu / 100 if use else None, celsius, milliwatts and milliwatts / 1e3)

    def _handle(self) -> Any:
        with _asking() as nvml:
            return nvml.nvmlDeviceGetHandleByIndex(self.index)

    def __str__(self) -> str:
        return f"{self.model} (compute capability {self.capability / 10})"


def list_nvidia_gpus() -> list[NvidiaGpu]:
    """In nvidia-smi's order, or that of CUDA_VISIBLE_DEVICES. Raises if the driver cannot be asked."""
    gpus = []
    with _asking() as nvml:
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError_NoPermission):  # another container's or job's
                gpus.append(_describe(nvml, index))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return gpus if visible is None else list(_named(gpus, visible))


def usable_nvidia_gpu(index: int) -> NvidiaGpu:
    gpus = list_nvidia_gpus()
    if not gpus:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise BackendError(
            "no NVIDIA GPU was found" + f" in CUDA_VISIBLE_DEVICES={hidden}" * (hidden is not None)
        )
    if not 0 <= index < len(gpus):
        raise BackendError(f"there is no NVIDIA GPU {index}: --gpu may be from 0 to {len(gpus) - 1}")
    if gpus[index].capability < LEAST_CAPABILITY:
        raise BackendError(f"GPU {index} is an {gpus[index]}, but 8.0 or later is needed")
    return gpus[index]


def load_library(name: str) -> str:
    """One of the driver's. Returns its name for `dlopen`."""
    place = name if system_path("/") == Path("/") else str(system_path(f"/usr/lib/{name}"))
    try:
        ctypes.CDLL(place)
    except OSError:
        raise BackendError(f"NVIDIA's driver library {name} was not found ({_REMEDY})") from None
    return place


def _if_supported(nvml: Any, question: Any, *arguments: Any) -> Any:
    try:
        return question(*arguments)
    except nvml.NVMLError_NotSupported:
        return None


def _describe(nvml: Any, index: int) -> NvidiaGpu:
    handle, device_number = nvml.nvmlDeviceGetHandleByIndex(index), None
    with suppress(nvml.NVMLError):  # only the lock wants it, and has another way
        device_number = nvml.nvmlDeviceGetMinorNumber(handle)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    memory = _if_supported(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    return NvidiaGpu(
        model=nvml.nvmlDeviceGetName(handle),
        address=nvml.nvmlDeviceGetUUID(handle),
        capability=10 * major + minor,
        index=index,
        minor=device_number,
        driver=nvml.nvmlSystemGetDriverVersion(),
        memory_limit_bytes=int(memory.total) if memory else None,
    )


def _named(gpus: list[NvidiaGpu], names: str) -> Iterator[NvidiaGpu]:
    """As CUDA reads the list: indices or the starts of UUIDs, up to the first that names nothing."""
    for name in map(str.strip, names.split(",")):
        found = [
            gpu
            for index, gpu in enumerate(gpus)
            if name == str(index) or (name.startswith("GPU-") and gpu.address.startswith(name))
        ]
        if len(found) != 1:
            return
        yield found[0]


@contextmanager
def _asking() -> Iterator[Any]:
    load_library("libnvidia-ml.so.1")
    import pynvml  # only on a machine that has the driver: it takes a while

    try:
        _start_nvml(os.getpid())
        yield pynvml
    except pynvml.NVMLError as error:
        raise BackendError(f"NVIDIA's driver does not answer: {error} ({_REMEDY})") from None


@cache
def _start_nvml(process: int) -> None:
    import pynvml

    pynvml.nvmlInit()
