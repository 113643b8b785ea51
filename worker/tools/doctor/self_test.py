"""The checks that use the GPU. Each runs in a process of its own, because a GPU fault ends its process."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from haloq.worker.devices import opening
from haloq.worker.devices.arena import probe_arena
from haloq.worker.devices.check.rates import measure_rates
from haloq.worker.devices.choice import BackendChoice
from haloq.worker.errors import BackendError
from haloq.worker.tools.doctor.finding import Finding

_REPORT = "please report this output. Until then, use --backend cpu"


def check_gpu(choice: BackendChoice) -> Iterator[Finding]:
    """Stops at the first check that fails."""
    for subject, check in (("ROCm", _runtime), ("kernels", _kernels), ("rates", _memory_and_rates)):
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
    version = opening.connect(choice, exact=False).runtime_version
    if not version:
        return [Finding("ROCm", f"{choice.runtime} is a stand-in, so rates mean nothing", "warn")]
    return [Finding("ROCm", f"HIP {version // 10**7}.{version // 10**5 % 100}, from {choice.runtime}")]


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
    probe = probe_arena(backend)
    arena = Finding("expert slots", f"read in place; {probe.reason}")
    if not probe.direct:
        arena = Finding("expert slots", f"copied; {probe.reason}", "warn", "this works, but more slowly")
    return [arena, *(Finding("rate", f"{label}: {rate}") for label, rate in measure_rates(backend))]
