"""The checks that use the GPU. Each runs in a process of its own, because a GPU fault ends its process."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

from haloq.native._gpu import GpuBackend
from haloq.worker.devices import opening
from haloq.worker.devices.arena import probe_arena
from haloq.worker.devices.check.rates import measure_rates
from haloq.worker.devices.choice import BackendChoice
from haloq.worker.errors import BackendError
from haloq.worker.tools.doctor.finding import Finding

_REPORT = "please report this output. Until then, use --backend cpu"
_RUNTIMES = {"hip": "ROCm", "cuda": "CUDA"}
# Before it, the runtime ignored the request to let the GPU cache registered memory.
_LEAST_GOOD_HIP = (7, 14)
_NEWER_ROCM = "install ROCm 10 (the package amdrocm-runtime), so that experts are read in place"
_TRANSFER_BYTES = 2**26
_SLOW_BUS_BYTES_PER_SECOND = 10e9  # PCIe 3.0 x16 gives 12


def check_gpu(choice: BackendChoice) -> Iterator[Finding]:
    """Stops at the first check that fails."""
    for subject, check in (
        (_RUNTIMES[choice.name], _runtime),
        ("kernels", _kernels),
        ("rates", _memory_and_rates),
    ):
        findings = _in_child(subject, check, choice)
        yield from findings
        if any(finding.state == "FAIL" for finding in findings):
            return


def _in_child(
    subject: str, check: Callable[[BackendChoice], list[Finding]], choice: BackendChoice
) -> list[Finding]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        try:
            return child.submit(check, choice).result()
        except BackendError as error:
            return [Finding(subject, str(error), "FAIL")]
        except BrokenProcessPool:
            return [Finding(subject, "a GPU fault ended the process (see `dmesg`)", "FAIL", _REPORT)]


def _runtime(choice: BackendChoice) -> list[Finding]:
    backend, subject = opening.connect(choice, exact=False), _RUNTIMES[choice.name]
    version = backend.runtime_version
    if not version:
        return [Finding(subject, f"{choice.runtime} is a stand-in, so rates mean nothing", "warn")]
    if choice.name == "cuda":
        kernels = f"{opening.code_object_path(choice.gpu).name} on {backend.compute_units} multiprocessors"
        return [Finding(subject, f"{version // 1000}.{version // 10 % 100}, with {kernels}")]
    major, minor = version // 10**7, version // 10**5 % 100
    text = f"HIP {major}.{minor}, from {choice.runtime}"
    if (major, minor) < _LEAST_GOOD_HIP:
        return [Finding(subject, text, "warn", _NEWER_ROCM)]
    return [Finding(subject, text)]


def _kernels(choice: BackendChoice) -> list[Finding]:
    results = opening.check_kernels(choice)
    if failed := opening.failures(results):
        lines = ("{}: error {:.2g}, allowed {:.2g}".format(name, *results[name]) for name in failed)
        summary = Finding(
            "kernels", f"{len(failed)} of {len(results)} cases differ from the CPU", "FAIL", _REPORT
        )
        return [*(Finding("kernel", line, "FAIL") for line in lines), summary]
    worst = max(error / tolerance for error, tolerance in results.values())
    return [
        Finding("kernels", f"all {len(results)} cases match the CPU, within {worst:.0%} of their tolerance")
    ]


def _memory_and_rates(choice: BackendChoice) -> list[Finding]:
    backend = opening.connect(choice, exact=False)
    slots = _bus(backend) if choice.gpu and choice.gpu.discrete else _arena(backend)
    return [slots, *(Finding("rate", f"{label}: {rate}") for label, rate in measure_rates(backend))]


def _arena(backend: GpuBackend) -> Finding:
    probe = probe_arena(backend)
    if probe.direct:
        return Finding("expert slots", f"read in place; {probe.reason}")
    return Finding("expert slots", f"copied; {probe.reason}", "warn", "this works, but more slowly")


def _bus(backend: GpuBackend) -> Finding:
    on_gpu, pinned = backend.allocate(_TRANSFER_BYTES), backend.allocate_pinned(_TRANSFER_BYTES)
    spans = np.array([[on_gpu.address, pinned.host_address, _TRANSFER_BYTES]])
    seconds = []
    for _ in range(5):  # an idle link takes a moment to come up to speed
        start = time.perf_counter()
        backend.wait_for_transfer(backend.transfer(spans, True, 0))
        seconds.append(time.perf_counter() - start)
    rate = _TRANSFER_BYTES / min(seconds)
    text = f"{rate / 1e9:.1f} GB/s from pinned RAM to the GPU"
    if rate < _SLOW_BUS_BYTES_PER_SECOND:
        return Finding("bus", text, "warn", "experts that do not fit the GPU need a slot with 16 PCIe lanes")
    return Finding("bus", text)
