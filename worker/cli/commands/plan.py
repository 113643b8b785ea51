"""`haloq plan`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from haloq.worker.cli.option_groups import with_option_groups
from haloq.worker.cli.options import AsJson, EngineOptions
from haloq.worker.cli.units import parse_size

app = typer.Typer()


@app.command()
@with_option_groups
def plan(
    engine: EngineOptions,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Plan for a machine with this much available.")
    ] = None,
    gpu_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Plan for a GPU that may use this much of it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show how a model would use memory. Needs only its header."""
    memory_bytes = None if memory is None else parse_size(memory)
    gpu_bytes = None if gpu_memory is None else parse_size(gpu_memory)
    settings = engine.settings(weights=False)
    from haloq.worker.engine.loading import preview_plan
    from haloq.worker.memory.admission.report import describe

    planned = preview_plan(settings, memory_bytes, gpu_bytes)
    print(json.dumps(asdict(planned)) if as_json else describe(planned))
