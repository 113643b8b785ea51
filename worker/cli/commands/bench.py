"""`haloq bench`."""

import json
from dataclasses import replace
from typing import Annotated

import typer

from haloq.worker.cli.option_groups import with_option_groups
from haloq.worker.cli.options import AsJson, EngineOptions

app = typer.Typer()


@app.command()
@with_option_groups
def bench(
    engine: EngineOptions,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Tokens of each random prompt.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=1, help="Tokens of each answer.")] = 32,
    sequences: Annotated[int, typer.Option(min=1, help="Requests that run together.")] = 1,
    pruning: Annotated[bool, typer.Option(help="Skip the prefill work that no answer depends on.")] = True,
    as_json: AsJson = False,
) -> None:
    """Measure the engine's prefill and decode speed."""
    settings = engine.settings()
    from haloq.worker.engine.loading import open_engine
    from haloq.worker.tools.benchmark import measure

    settings = replace(
        settings,
        context=settings.context or prompt_tokens + output_tokens,
        max_sequences=settings.max_sequences or sequences,
        uses_tokenizer=False,
    )
    with open_engine(settings) as opened:
        opened.model.pruning = pruning
        result = measure(opened, prompt_tokens, output_tokens, sequences)
    if as_json:
        print(json.dumps(result))
        return
    print(f"{sequences} x ({prompt_tokens} + {output_tokens}) tokens on the {result['backend']} back end")
    print(f"prefill  {result['prefill_tokens_per_second']:10.1f} tokens/s")
    print(f"decode   {result['decode_tokens_per_second']:10.1f} tokens/s")
    print(f"disk     {result['disk_read_bytes'] / 2**20:10.1f} MiB read")
