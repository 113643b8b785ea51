"""The input of a batch, which every command takes in the same way."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from haloq.api.documents.content import PdfPages
from haloq.api.wire.errors import HaloqError

if TYPE_CHECKING:
    from haloq.api.sources.recipe import Recipe
    from haloq.api.wire.source import Source


class Detail(StrEnum):
    AUTO = "auto"
    LOW = "low"
    HIGH = "high"


def _option(description: str, metavar: str, **details: Any) -> Any:
    return typer.Option(help=description, metavar=metavar, show_default=False, **details)


Encoding = Annotated[str | None, _option("The encoding of text that is not Unicode, such as cp1250.", "NAME")]
Pdf = Annotated[
    PdfPages | None, _option("How a PDF's pages are sent. By default as text.", "text|images|both")
]
AsCsv = Annotated[bool, typer.Option("--csv", help="Write CSV, as for an output that is named *.csv.")]


@dataclass(frozen=True)
class SourceOptions:
    """An option group: see `with_option_groups`."""

    places: Annotated[
        list[str],
        typer.Argument(
            help="A folder, a glob or files; a CSV, XLSX or Parquet table; or Batch JSONL (- for stdin).",
            metavar="SOURCE",
        ),
    ]
    prompt: Annotated[
        list[str] | None, _option("A question. It may repeat. {NAME} is a table's column.", "TEXT")
    ] = None
    schema: Annotated[str | None, _option("A JSON Schema for the answers to --prompt.", "FILE|JSON")] = None
    questions: Annotated[Path | None, _option("A TOML or JSON file of named questions.", "FILE")] = None
    system: Annotated[str | None, _option("The system message.", "TEXT")] = None
    max_tokens: Annotated[int | None, _option("The most tokens of each answer.", "N", min=1)] = None
    temperature: Annotated[
        float | None, _option("The temperature. By default 0, or 1 with reasoning.", "T")
    ] = None
    detail: Annotated[Detail | None, _option("low gives an image fewer tokens.", "auto|low|high")] = None
    reasoning_effort: Annotated[
        str | None, _option("How much to think: none (the default), low, high or max.", "LEVEL")
    ] = None
    for_model: Annotated[
        str | None, _option("Send the requests only to workers with this model name.", "NAME")
    ] = None
    encoding: Encoding = None
    pdf: Pdf = None
    sheet: Annotated[
        str | None, _option("The sheet of a workbook. By default, the first that fits.", "NAME")
    ] = None
    header_row: Annotated[int | None, _option("The line of a table's header, or 0 for none.", "N", min=0)] = (
        None
    )
    evidence: Annotated[
        bool, typer.Option("--evidence", help="Give each answer a quote, a page and a confidence.")
    ] = False
    stop_repeats: Annotated[
        bool, typer.Option("--stop-repeats", help="Stop and flag an answer that repeats itself.")
    ] = False
    limit: Annotated[int | None, _option("Take only the first N files, rows or lines.", "N", min=1)] = None

    @property
    def name(self) -> str:
        """The same from any working folder."""
        return ", ".join(str(Path(place).expanduser().resolve()) for place in self.places)

    def recipe(self) -> "Recipe":
        from haloq.api.sources.questions import Asking, questions_of_prompts, read_questions
        from haloq.api.sources.recipe import Recipe

        if self.schema is not None and not self.prompt:
            raise HaloqError("--schema goes with --prompt. In a --questions file, each has its own")
        questions = questions_of_prompts(self.prompt or [], self.schema)
        if self.questions:
            questions += read_questions(self.questions)
        detail = self.detail.value if self.detail else None
        asking = Asking(
            self.system,
            self.max_tokens,
            self.temperature,
            self.reasoning_effort,
            detail,
            self.for_model,
            self.evidence,
            self.stop_repeats,
        )
        return Recipe(
            self.places,
            questions,
            asking,
            self.limit,
            self.encoding,
            sheet=self.sheet,
            header_row=self.header_row,
            pdf=self.pdf,
        )

    def own_files(self) -> list[Path]:
        """These may lie in the source's folder, and are no input."""
        schema = self.schema if self.schema and not self.schema.lstrip().startswith("{") else None
        return [Path(path).resolve() for path in (self.questions, schema) if path]

    def open(self, output: str | None = None) -> "Source":
        return self.recipe().open(self.own_files() + ([Path(output)] if output else []))
