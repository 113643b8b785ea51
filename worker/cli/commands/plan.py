"""`haloq plan`."""

import json
from dataclasses import asdict

import typer

from haloq.worker.cli.option_groups import with_option_groups
from haloq.worker.cli.options import AsJson, EngineOptions

app = typer.Typer()


@app.command()
@with_option_groups
def plan(engine: EngineOptions, as_json: AsJson = False) -> None:
    """Show how a model would use memory. Needs only its header.

    --memory and --gpu-memory may describe another machine.
    """
    settings = engine.settings(weights=False)
    from haloq.worker.engine.loading import preview_plan
    from haloq.worker.memory.admission.report import describe

    planned = preview_plan(settings, settings.memory_bytes, settings.gpu_memory_bytes)
    print(json.dumps(asdict(planned)) if as_json else describe(planned))
