"""`haloq score`."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from haloq.api.wire.errors import HaloqError
from haloq.worker.cli.option_groups import with_option_groups
from haloq.worker.cli.options import AsJson, EngineOptions
from haloq.worker.cli.terminal import say

if TYPE_CHECKING:
    from haloq.worker.tools.quality.scoring import EncodedCase

app = typer.Typer()


@app.command()
@with_option_groups
def score(
    panel: Annotated[Path, typer.Argument(help="A panel's folder, or its manifest.tsv.", metavar="PANEL")],
    engine: EngineOptions,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Also write each case's figures, as TSV."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure mean NLL and top-1 agreement on a quality panel."""
    from haloq.worker.cli.output import check_output
    from haloq.worker.tools.quality.panel import manifest_of, read_panel

    contents = read_panel(panel)
    if output:
        check_output(str(output), [str(manifest_of(panel))])
    settings = engine.settings()

    import numpy as np

    from haloq.worker.engine.loading import open_engine
    from haloq.worker.frontend.frontend import Frontend
    from haloq.worker.tools.quality.scoring import encode_case, score_case, summarize, write_cases

    frontend = Frontend(settings.model, settings.context)
    cases = [encode_case(frontend, case) for case in contents.cases]
    judged = _is_the_panels_checkpoint(settings.model) and contents.is_general_100
    _warn_of_other_prompts(cases)
    longest = max(len(case.prompt) + len(case.targets) for case in cases)

    scores = []
    with ExitStack() as stack:
        table = stack.enter_context(_create(output)) if output else None
        model = stack.enter_context(open_engine(replace(settings, context=settings.context or longest)))
        for number, case in enumerate(cases, 1):
            tokens = np.array(case.prompt + case.targets[:-1], np.int32)
            result = score_case(frontend.tokenizer, case, model.logits(tokens, first=len(case.prompt) - 1))
            scores.append(result)
            say(f"{number}/{len(cases)} {result.id}: mean NLL {result.nll / result.target_tokens:.4f}")
        if table:
            write_cases(table, scores)
        totals = summarize(scores, judged) | {"system_fingerprint": model.info.fingerprint}
    print(json.dumps(totals) if as_json else _report(totals))
    raise typer.Exit(1 if totals["passed"] is False else 0)


def _is_the_panels_checkpoint(model: Path) -> bool:
    from haloq.worker.files.gguf import open_gguf
    from haloq.worker.tools.quality.scoring import PANEL_CHECKPOINT

    revision = open_gguf(model, header_only=True).text("general.source.revision", "")
    if revision != PANEL_CHECKPOINT:
        say(
            f"warning: the published figures and the pass mark are for DeepSeek V4.1 Flash at checkpoint "
            f"{PANEL_CHECKPOINT}, but this file's general.source.revision is {revision or 'not set'}"
        )
    return revision == PANEL_CHECKPOINT


def _warn_of_other_prompts(cases: "list[EncodedCase]") -> None:
    if others := [
        case for case in cases if case.case.reference_prompt_tokens not in (None, len(case.prompt))
    ]:
        first = others[0]
        say(
            f"warning: {len(others)} prompts differ in length from the panel's; {first.case.id} "
            f"has {len(first.prompt)} tokens here and {first.case.reference_prompt_tokens} there"
        )


def _create(path: Path) -> TextIO:
    try:
        return path.open("w", encoding="utf-8", newline="")
    except OSError as error:
        raise HaloqError(f"cannot write {path}: {error.strerror}") from None


def _report(totals: dict[str, Any]) -> str:
    from haloq.worker.tools.quality.scoring import PASS_MEAN_NLL, PASS_TOKENS, PASS_TOP1

    rows = {
        "cases": f"{totals['cases']} ({totals['tokens']} tokens)",
        "mean NLL": f"{totals['mean_nll']:.6f}",
        "top-1 agreement": "unknown: no case has a response with the same tokens",
        "first match": f"{totals['first_matches']} of {totals['cases']}",
        "greedy prefix": f"{totals['mean_greedy_prefix']:.2f} tokens",
    }
    if compared := totals["compared_tokens"]:
        rows["top-1 agreement"] = f"{totals['top1_matches']} of {compared} ({totals['top1_agreement']:.1%})"
        rows["target MAE"] = f"{totals['target_mae']:.4f}"
    if totals["passed"] is not None:
        mark = f"{PASS_TOKENS} tokens, mean NLL at most {PASS_MEAN_NLL}, top-1 at least {PASS_TOP1}"
        rows["pass mark"] = f"{'passed' if totals['passed'] else 'FAILED'} ({mark})"
    return "\n".join(f"{name:<17}{value}" for name, value in rows.items())
