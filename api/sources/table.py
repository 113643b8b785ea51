"""A table, whose columns fill the prompts."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

from haloq.api.sources.layout import Layout
from haloq.api.sources.questions import Asking, Question, text_part
from haloq.api.sources.subjects import QuestionSource, Subject
from haloq.api.sources.tables.records import Record, column_key
from haloq.api.sources.tables.table_file import TableFile, TableOptions
from haloq.api.wire.answer_fields import distinct
from haloq.api.wire.errors import HaloqError, RequestError
from haloq.api.wire.source import Request

# {column}, or {{text}} for the braces themselves. JSON in a prompt has quotes, and is left alone.
_PLACEHOLDER = re.compile(r'\{\{([^{}"\n]++)\}\}|\{(?!\s*+\})([^{}"\n]++)\}')


@dataclass(frozen=True)
class Row(Subject):
    record: Record


class TableSource(QuestionSource[Row]):
    def __init__(
        self,
        path: Path,
        questions: Sequence[Question],
        asking: Asking,
        limit: int | None,
        options: TableOptions,
    ) -> None:
        super().__init__(questions, asking, limit)
        wanted = [name for question in questions for name in placeholders(question.prompt)]
        self._file = TableFile(path, wanted, options)
        self._columns = distinct(self._file.columns)
        self._places = {name: _place(name, self._file.columns, path) for name in wanted}

    def subjects(self) -> Iterator[Row]:
        for number, record in enumerate(self._file, start=1):
            text = json.dumps([self._columns, record.cells, record.problem])
            cells = record.cells + [""] * len(self._columns)
            label = {"row": number, "columns": dict(zip(self._columns, cells, strict=False))}
            label |= {"notes": [record.note]} if record.note else {}
            # By content, so that a row stays the same when others are put above it.
            key = hashlib.sha256(text.encode()).hexdigest()[:32]
            yield Row(f"row-{number}", key, label, record.line, len(text) * len(self.questions), record)

    def layout(self) -> Layout:
        return self._layout("row", self._columns, self._file.kinds)

    def _requests(self, subject: Row) -> list[Request]:
        if problem := self._problem(subject.record):
            raise RequestError(problem, "invalid_row")
        return [self._ask(subject, question) for question in self.questions]

    def content_digest(self, subject: Row) -> str:
        return subject.key

    def _problem(self, record: Record) -> str | None:
        if record.problem:
            return record.problem
        if any(place >= record.width for place in self._places.values()):
            return f"the row has only {record.width} of the header's {len(self._columns)} cells"
        used = [record.cells[place] for place in self._places.values() if place < len(record.cells)]
        if self._places and not any(used):
            return f"the row has nothing under {', '.join(self._places)}"
        return None

    def _ask(self, row: Row, question: Question) -> Request:
        cells = list(row.label["columns"].values())
        pieces: list[str | int] = []  # our text, and the places of cells
        if has_columns := bool(placeholders(question.prompt)):
            for piece in _template(question.prompt):
                pieces.append(self._places[piece[0]] if isinstance(piece, tuple) else piece)
        else:
            for place, name in enumerate(self._columns):
                pieces += ["\n" * bool(place) + f"{name}: ", place]
        texts = [cells[piece] if isinstance(piece, int) else piece for piece in pieces]
        spans = [
            {"start": end - len(text), "end": end, "column": self._columns[piece]}
            for piece, text, end in zip(pieces, texts, accumulate(map(len, texts)), strict=True)
            if isinstance(piece, int) and text and self.asking.evidence
        ]
        if has_columns:
            return self._request(row, question, [], "".join(texts), spans)
        prompt = "".join(map(str, _template(question.prompt)))
        return self._request(row, question, [text_part("".join(texts))], prompt, spans)


@lru_cache(maxsize=256)
def _template(prompt: str) -> list[str | tuple[str]]:
    """Its text, and the names of its columns."""
    pieces: list[str | tuple[str]] = []
    start = 0
    for match in _PLACEHOLDER.finditer(prompt):
        pieces += [prompt[start : match.start()], f"{{{match[1]}}}" if match[1] else (match[2],)]
        start = match.end()
    return [*pieces, prompt[start:]]


def placeholders(prompt: str) -> list[str]:
    return [piece[0] for piece in _template(prompt) if isinstance(piece, tuple)]


def _place(name: str, columns: list[str], path: Path) -> int:
    places = [at for at, column in enumerate(columns) if column == name] or [
        at for at, column in enumerate(columns) if column_key(column) == column_key(name)
    ]
    if len(places) > 1:
        raise HaloqError(f"{path} has {len(places)} columns named {name!r}: rename all but one")
    if not places:
        raise HaloqError(
            f"the prompt has {{{name}}}, but {path} has no such column. Its header reads "
            f"{', '.join(map(repr, columns))[:500]}. For the braces themselves, write {{{{{name}}}}}"
        )
    return places[0]
