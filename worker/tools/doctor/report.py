"""The order of the checks, and the runs of a full report."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from haloq.worker.devices.choice import BackendChoice, usable_gpu, usable_runtime
from haloq.worker.devices.device import TARGET, list_gpus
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
    try:
        gpu = usable_gpu(gpu_index)
        yield Finding("GPU", f"{gpu.target} at {gpu.address}, which this user may open")
        yield from machine.check_gpu_setup(gpu)
        runtime = usable_runtime()
    except BackendError as error:
        # A machine without our GPU is sound: it computes on the CPU.
        expected = gpu_index > 0 or any(gpu.target == TARGET for gpu in list_gpus())
        yield Finding("GPU", f"{error}; the CPU will be used", "FAIL" if expected else "warn")
        return
    yield from self_test.check_gpu(BackendChoice("hip", "", gpu, runtime))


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
