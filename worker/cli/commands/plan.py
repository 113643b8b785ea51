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
    """Show whether a model will run, and how it would use memory. Needs only its header.

    --memory and --gpu-memory may describe another machine.
    """
    settings = engine.settings(weights=False)
    from haloq.worker.engine.loading import preview_plan
    from haloq.worker.files.gguf import open_gguf
    from haloq.worker.memory.admission.report import describe
    from haloq.worker.models.families import require_runnable
    from haloq.worker.tools.summary import summarise

    require_runnable(header := open_gguf(settings.model, header_only=True))
    model = summarise(header)
    planned = preview_plan(settings, settings.memory_bytes, settings.gpu_memory_bytes)
    print(
        json.dumps(asdict(planned) | {"model": asdict(model)})
        if as_json
        else f"{model}\n\n{describe(planned)}"
    )
