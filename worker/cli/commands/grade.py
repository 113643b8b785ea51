"""`haloq grade`. It works in a client-only install."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from haloq.worker.cli.options import AsJson
from haloq.worker.cli.terminal import printable

if TYPE_CHECKING:
    from haloq.api.sources.grading import Grades

app = typer.Typer()

_SHOWN_CHARACTERS = 80


@app.command()
def grade(
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="The output of a run, in any format.")],
    expected: Annotated[
        Path, typer.Option(metavar="FILE", help="A table with a column for each field that is to be graded.")
    ],
    key: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Match rows by this. By default file, row or custom_id."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare results with expected answers: each field's accuracy, and the rows that differ."""
    from haloq.api.sources import grading

    grades = grading.grade(results, expected, key)
    if as_json:
        accuracy = {name: right / grades.rows for name, right in grades.right.items()}
        print(json.dumps(asdict(grades) | {"accuracy": accuracy}))
    else:
        print(printable("\n".join(_report(grades))))
    raise typer.Exit(1 if grades.differences or grades.missing else 0)


def _report(grades: "Grades") -> list[str]:
    lines = [
        f"{each.key}, {each.field}: expected {_short(each.expected)}, got {_short(each.answer)}"
        + (f" ({each.status})" if each.status not in ("", "ok") else "")
        for each in grades.differences
    ]
    lines += [""] * bool(lines)
    width = max(map(len, grades.right))
    for name, right in grades.right.items():
        lines.append(f"{name:<{width}}  {right / grades.rows:>6.1%}  {right:,} of {grades.rows:,}")
    differing = len({each.key for each in grades.differences})
    lines.append(f"Rows that are right in every field: {grades.rows - differing:,} of {grades.rows:,}")
    if grades.missing:
        lines.append(
            f"Not in the results, and not counted: {len(grades.missing):,}, such as {grades.missing[0]}"
        )
    return lines


def _short(text: str) -> str:
    cut = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
    return json.dumps(cut, ensure_ascii=False) if text else "nothing"
