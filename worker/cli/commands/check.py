"""`haloq check`."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from haloq.api.wire.errors import HaloqError, RequestError
from haloq.worker.cli.option_groups import with_option_groups
from haloq.worker.cli.options import Context, Model, Vision, model_path, vision_path
from haloq.worker.cli.source_options import SourceOptions
from haloq.worker.cli.terminal import printable
from haloq.worker.units import format_duration

if TYPE_CHECKING:
    from haloq.api.wire.source import BadLine, Request
    from haloq.worker.service.rates import Rates
    from haloq.worker.tools.preview import Preview

app = typer.Typer()

_NOTABLE_LOSS = 1.1  # of prompt tokens to compute


@app.command()
@with_option_groups
def check(
    source: SourceOptions,
    model: Model,
    context: Context = None,
    vision: Vision = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line for each request.")] = False,
) -> None:
    """Find what would fail, and count the tokens and the hours. Needs no weights."""
    items = source.open()
    path = model_path(model, weights=False)
    from haloq.worker.frontend.frontend import Frontend
    from haloq.worker.service.rates import known_rates
    from haloq.worker.tools.preview import Preview

    preview = Preview(Frontend(path, context, vision_path(vision, weights=False)))
    report = sys.stderr if as_json else sys.stdout
    total = failed = 0
    last_message = None
    last_notes: list[str] = []
    for item in items:
        fields = _checked(preview, item)
        total, failed = total + 1, failed + bool(fields["error"])
        label = item.label or {}
        notes = [f"{label['file']}: {note}" for note in label.get("notes", ()) if "file" in label]
        if notes and notes != last_notes:
            print(*(printable(f"note: {note}") for note in notes), sep="\n", file=report)
        last_notes = notes
        if as_json:
            noted = {"notes": label["notes"]} if "notes" in label else {}
            print(json.dumps({"custom_id": item.custom_id, **fields, **noted}))
        elif fields["error"] and fields["error"]["message"] != last_message:  # once for all its questions
            print(printable(last_message := fields["error"]["message"]))
    if not total:
        raise HaloqError(f"{source.places[0]} holds no requests")
    context = preview.frontend.context
    head = f"{total - failed:,} of {total:,} requests can run with a context of {context:,} tokens."
    print(head, *_totals(preview, known_rates(path)), sep="\n", file=report)
    raise typer.Exit(1 if failed else 0)


def _checked(preview: "Preview", item: "Request | BadLine") -> dict[str, Any]:
    from haloq.api.wire.results import Failure, Result
    from haloq.api.wire.source import BadLine

    try:
        if isinstance(item, BadLine):
            raise item.error
        jobs, parts = preview.add(item)
    except RequestError as error:
        message = Result.of(item, failure=Failure.refusal(error)).error_message
        refusal = {"code": error.code, "message": message, "param": error.param}
        return {"error": refusal, "prompt_tokens": None, "token_ids": None}
    counted = {"error": None, "prompt_tokens": sum(len(job.prompt) for job in jobs)}
    if parts > 1:
        return counted | {"token_ids": None, "parts": parts}
    return counted | {"token_ids": preview.frontend.token_ids(jobs[0].prompt)}


def _totals(preview: "Preview", rates: "Rates | None") -> list[str]:
    computed, least = preview.sharing.tokens, preview.sharing_with_schemas_last.tokens
    lines = [
        f"Prompts: {preview.prompt_tokens:,} tokens, the longest {preview.longest_tokens:,}. "
        f"After sharing: {computed:,} tokens.",
        f"Answers: up to {preview.output_tokens:,} tokens.",
    ]
    if preview.split_requests:
        lines.append(
            f"Too long for the context, so answered in parts: {preview.split_requests:,} requests. "
            "Combining their answers is not counted."
        )
    if rates:
        prefill, decode = rates.prefill_tokens_per_second, rates.decode_tokens_per_second
        lines.append(
            f"Time: {format_duration(computed / prefill)} for the prompts and up to "
            f"{format_duration(preview.output_tokens / decode)} for the answers, at this machine's latest "
            f"{prefill:,.0f} and {decode:,.1f} tokens/s."
        )
    else:
        lines.append("Time: unknown until this machine has run the model. Try `haloq run --limit 3`.")
    lines += [
        printable(f"warning: {text} ({count:,} of the requests)") for text, count in preview.warnings.items()
    ]
    if computed > _NOTABLE_LOSS * least:
        lines.append(
            f"warning: sharing is lost, because different schemas stand before the same text. With "
            f'"schema_position": "last" in the bodies, {least:,} prompt tokens would be computed.'
        )
    return lines
