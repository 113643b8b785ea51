"""`haloq doctor`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from haloq.api.wire.errors import HaloqError
from haloq.worker.cli.options import model_path, require_engine, setting

if TYPE_CHECKING:
    from haloq.worker.tools.doctor.finding import Finding

app = typer.Typer()

_PROMPT_TOKENS = (8192, 16384, 65536)


@app.command()
def doctor(
    model: Annotated[str | None, setting("model", "Also measure this model's disk.", metavar="M")] = None,
    gpu: Annotated[int, setting("gpu", "The index of the GPU.", min=0)] = 0,
    full: Annotated[bool, typer.Option("--full", help="Also run `bench` and `score` on the model.")] = False,
    panel: Annotated[Path | None, typer.Option(help="The quality panel for --full.")] = None,
    prompt_tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, help="A prompt's length for --full, in place of 8K, 16K and 64K. May repeat."),
    ] = None,
) -> None:
    """Check the machine and the GPU's kernels. Prints a report to paste."""
    if full and not model:
        raise HaloqError("--full runs a model: give --model")
    if not full and (panel or prompt_tokens):
        raise HaloqError("--panel and --prompt-tokens are for --full")
    require_engine()
    from haloq.worker.tools.doctor.report import check_machine, run_model
    from haloq.worker.tools.quality.panel import read_panel

    if panel:
        read_panel(panel)  # a wrong path should not cost the benchmarks' time
    path = model_path(model) if model else None
    sound = _show(check_machine(gpu, path))
    if sound and full and path:
        sound = _show(run_model(gpu, path, prompt_tokens or _PROMPT_TOKENS, panel))
    raise typer.Exit(0 if sound else 1)


def _show(findings: "Iterable[Finding]") -> bool:
    sound = True
    for finding in findings:
        print(finding, flush=True)
        sound &= finding.state != "FAIL"
    return sound
