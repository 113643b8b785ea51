"""How to open a source. Plain values, so that a schedule can store them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from haloq.api.documents.encodings import check_encoding
from haloq.api.sources.jsonl import JsonlSource
from haloq.api.sources.layout import Layout
from haloq.api.sources.listing import is_pattern, list_files
from haloq.api.sources.questions import Asking, Question
from haloq.api.sources.subjects import QuestionSource
from haloq.api.sources.table import TableSource, placeholders
from haloq.api.sources.tables.table_file import SUFFIXES as TABLE_SUFFIXES
from haloq.api.sources.tables.table_file import TableOptions
from haloq.api.wire.errors import HaloqError
from haloq.api.wire.source import BadLine, Request, Source, SourceSize

_DOCUMENT_SUFFIXES = (
    *(
        ".md",
        ".html",
        ".htm",
        ".pdf",
        ".docx",
        ".doc",
        ".rtf",
        ".odt",
        ".ods",
        ".pptx",
        ".odp",
        ".epub",
        ".eml",
        ".msg",
    ),
    *(".png", ".jpg", ".jpeg", ".heic", ".webp", ".tif", ".tiff"),
)


@dataclass(frozen=True)
class Recipe:
    places: Sequence[str]  # files, folders and patterns
    questions: Sequence[Question] = ()  # none for JSONL
    asking: Asking = field(default_factory=Asking)
    limit: int | None = None
    encoding: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    pdf: str | None = None

    @classmethod
    def of_fields(cls, fields: dict[str, Any]) -> "Recipe":
        questions = [Question(**question) for question in fields["questions"]]
        parts: dict[str, Any] = {"questions": questions, "asking": Asking(**fields["asking"])}
        return cls(**fields | parts)

    def open(self, excluded: Sequence[Path] = ()) -> Source:
        """`excluded` are files and folders that a folder may hold but that are no input, such as results."""
        first = Path(self.places[0]).expanduser()
        is_one_file = len(self.places) == 1 and not is_pattern(str(first)) and not first.is_dir()
        suffix = first.suffix.lower()
        if not self.questions:
            if not is_one_file or suffix in TABLE_SUFFIXES + _DOCUMENT_SUFFIXES:
                raise HaloqError(f"what should be asked about {first}? Give --prompt or --questions")
            if self != Recipe(self.places, self.questions, limit=self.limit):
                raise HaloqError(
                    "JSONL holds whole requests, so of the source options it takes only --limit. "
                    "Set max_tokens, the model and the rest in each line's body"
                )
            lines = JsonlSource.from_path(first)
            return lines if self.limit is None else _FirstLines(lines, self.limit)
        if is_one_file and (suffix == ".jsonl" or str(first) == "-"):
            raise HaloqError("JSONL holds whole requests: --prompt and --questions are for files and tables")
        self.asking.check(self.questions)
        if self.encoding:
            check_encoding(self.encoding)
        if is_one_file and suffix in TABLE_SUFFIXES:
            options = TableOptions(self.encoding, self.sheet, self.header_row)
            return TableSource(first, self.questions, self.asking, self.limit, options)
        columns = dict.fromkeys(name for each in self.questions for name in placeholders(each.prompt))
        if is_one_file and suffix == ".ods" and columns:
            raise HaloqError(f"to ask about the rows of {first}, save it as XLSX or CSV")
        if self.sheet is not None or self.header_row is not None:
            raise HaloqError(
                "--sheet and --header-row are for one CSV, TSV or XLSX table that is given alone"
            )
        from haloq.api.sources.folder import FolderSource

        for name in columns:
            _warn_once(
                f"{{{name[:80]}}} goes to the model as it stands, since only a table that is given alone has "
                "columns. A file's text comes before the question by itself"
            )
        files = list_files(self.places, excluded)
        return FolderSource(files, self.questions, self.asking, self.limit, self.encoding, self.pdf)


@cache
def _warn_once(text: str) -> None:
    logging.getLogger(__name__).warning("%s", text)


def layout_of(source: Source) -> Layout:
    return source.layout() if isinstance(source, QuestionSource) else Layout()


@dataclass(frozen=True)
class _FirstLines:
    source: Source
    limit: int

    def __iter__(self) -> Iterator[Request | BadLine]:
        return islice(self.source, self.limit)

    def measure(self) -> SourceSize:
        size = self.source.measure()
        return SourceSize(min(size.requests, self.limit), size.size_bytes)

    def identity(self) -> str:
        return f"{self.source.identity()}:{self.limit}"
