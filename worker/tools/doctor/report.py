"""The order of the checks, and the runs of a full report."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from haloq.worker.devices.choice import choose_cuda, choose_hip, usable_gpu
from haloq.worker.devices.device import TARGET, list_gpus, system_path
from haloq.worker.devices.nvidia import NvidiaGpu, list_nvidia_gpus
from haloq.worker.errors import BackendError
from haloq.worker.tools.doctor import machine, self_test
from haloq.worker.tools.doctor.finding import Finding

_HALOQ = (sys.executable, "-P", "-c", "from haloq.worker.cli.main import main; main()")
_OUTPUT_TOKENS = 64
_BATCH_SEQUENCES = 8


def check_machine(gpu_index: int, model: Path | None) -> Iterator[Finding]:
    yield from machine.check_host()
    if model:
        yield from machine.check_disk(model)
    else:
        yield Finding("model's disk", "not measured: give --model")
    has_amd = any(gpu.target == TARGET for gpu in list_gpus())
    has_nvidia = not has_amd and _has_nvidia()
    try:
        if has_nvidia:
            choice = choose_cuda(gpu_index)
            assert isinstance(choice.gpu, NvidiaGpu)
            yield from machine.check_nvidia_setup(choice.gpu)
        else:
            gpu = usable_gpu(gpu_index)
            yield Finding("GPU", f"{gpu.target} at {gpu.address}, which this user may open")
            yield from machine.check_gpu_setup(gpu)
            choice = choose_hip(gpu_index)
    except BackendError as error:
        # A machine without a GPU of ours is sound: it computes on the CPU.
        reason = f"{error}" if has_amd or has_nvidia else f"{error}, nor NVIDIA's driver"
        state: Literal["FAIL", "warn"] = "FAIL" if gpu_index > 0 or has_amd or has_nvidia else "warn"
        yield Finding("GPU", f"{reason}; the CPU will be used", state)
        return
    yield from self_test.check_gpu(choice)


def _has_nvidia() -> bool:
    """Whether NVIDIA's driver is here, at least in part."""
    with suppress(BackendError):
        return bool(list_nvidia_gpus())
    return system_path("/dev/nvidiactl").exists()


def run_model(
    gpu_index: int, model: Path, prompt_tokens: Sequence[int], panel: Path | None
) -> Iterator[Finding]:
    """Each prompt alone, the shortest in a batch, and the panel."""
    engine = ("--model", model, "--gpu", gpu_index, "--json")
    for tokens, sequences in (
        *((tokens, 1) for tokens in prompt_tokens),
        (min(prompt_tokens), _BATCH_SEQUENCES),
    ):
        sizes = ("--prompt-tokens", tokens, "--output-tokens", _OUTPUT_TOKENS, "--sequences", sequences)
        yield _run(f"{sequences} x {tokens} tokens: ", "bench", *sizes, *engine)
    if panel:
        yield _run("", "score", panel, *engine)
    else:
        yield Finding("score", "not run", "warn", "give --panel to check the model's quality")


def _run(label: str, command: str, *arguments: Any) -> Finding:
    done = subprocess.run(
        [*_HALOQ, command, *map(str, arguments)], capture_output=True, text=True, check=False
    )
    if not done.stdout:
        reason = done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
        return Finding(command, label + reason, "FAIL")
    figures = json.loads(done.stdout, parse_float=lambda text: float(f"{float(text):.6g}"))
    text = ", ".join(f"{name} {value}" for name, value in figures.items())
    return Finding(command, label + text, "FAIL" if done.returncode else "ok")
