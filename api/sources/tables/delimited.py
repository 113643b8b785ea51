"""CSV and TSV, as people really save them: any delimiter and encoding, stray quotes, empty rows."""

import csv
import logging
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from haloq.api.documents.content import MAX_TEXT_CHARACTERS
from haloq.api.documents.encodings import SAMPLE_BYTES, find_encoding
from haloq.api.sources.lines import FENCE, MARK_ERRORS, UNDECODABLE, bounded_lines
from haloq.api.sources.tables.header import SAMPLE_ROWS, find_header, named
from haloq.api.sources.tables.records import Record, tidy_cells
from haloq.api.wire.errors import HaloqError
from haloq.api.wire.source import UnreadableSourceError

_DELIMITERS = ",;\t|"
_UNCLOSED = 'a quoted cell has no proper closing "'
_log = logging.getLogger(__name__)


class DelimitedFile:
    def __init__(self, path: Path, wanted: Collection[str], encoding: str | None) -> None:
        """`wanted` names columns that the table should have, which helps to find its delimiter."""
        self._path = path
        csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
        self._encoding = self._find_encoding(encoding)
        self._delimiter = max(self._delimiters(), key=lambda delimiter: self._fit(delimiter, wanted))

    def __iter__(self) -> Iterator[Record]:
        return self._records(self._delimiter)

    def _find_encoding(self, legacy: str | None) -> str:
        try:
            with self._path.open("rb") as file:
                encoding = find_encoding(file.read(SAMPLE_BYTES), legacy)
        except OSError as error:
            raise UnreadableSourceError(self._path, error) from None
        if encoding.guessed:
            _log.warning("%s is %s", self._path, encoding.note)
        return encoding.name

    def _delimiters(self) -> str:
        """In order of preference. Excel may name it in the first line."""
        if declared := _declared_delimiter(next(self._lines(), "") or ""):
            return declared
        return _DELIMITERS if self._path.suffix.lower() == ".csv" else "\t" + _DELIMITERS

    def _fit(self, delimiter: str, wanted: Collection[str]) -> tuple[float, ...]:
        """How well the delimiter explains the table."""
        records = list(islice(self._records(delimiter), SAMPLE_ROWS))
        if not records:
            return (-1,)
        header = find_header(records, wanted)
        rows = [record for record in records if record.line > header.line]
        fitting = sum(
            not row.problem
            and (len(row.cells) <= len(header.cells) <= row.width or row.width == header.width)
            for row in rows
        )
        fit = fitting / len(rows) if rows else 0.0
        # In a table of one column, a row that happens to hold the delimiter must not pass for the header.
        believable = (
            fit >= 0.5 if wanted or header is records[0] else fit > 0.8 and len(rows) >= len(records) / 4 - 1
        )
        is_split = len(header.cells) > 1 and (believable or len(records) == 1)
        return named(header, wanted), is_split, fit, len(header.cells)

    def _records(self, delimiter: str) -> Iterator[Record]:
        lines, behind = _Lines(self._lines()), enumerate(self._lines(), start=1)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        while True:
            first = lines.begin_row()
            try:
                if (row := next(reader, None)) is None:
                    return
                if first > 1 or not _declared_delimiter(lines.latest or ""):
                    yield from self._record(first, row, _swallowed(row, delimiter, first, lines.count))
            except csv.Error:
                if lines.count == first:
                    yield from self._alone(first, lines.latest, delimiter)
                    continue
                # The quote took these lines for part of its cell. One that opened a quote itself would end
                # in the same fault, so each is a row or fails, and none is read more than twice.
                yield Record(first, [], 0, _UNCLOSED)
                if lines.count > first + 1:
                    for number, line in behind:
                        yield from self._alone(number, line, delimiter) if number > first else ()
                        if number == lines.count - 1:
                            break
                lines.put_back()

    def _alone(self, number: int, line: str | None, delimiter: str) -> Iterator[Record]:
        if line is None:
            yield Record(number, [], 0, f"the row has over {MAX_TEXT_CHARACTERS:,} characters")
        elif (row := _leniently(line, delimiter)) is None:
            yield Record(number, [], 0, _UNCLOSED)
        else:
            yield from self._record(number, row)

    def _record(self, number: int, row: list[str], note: str | None = None) -> Iterator[Record]:
        if any(UNDECODABLE in cell for cell in row):
            cells = tidy_cells(cell.replace(UNDECODABLE, "\ufffd") for cell in row)
            problem = f"the row is not valid {self._encoding}: save it as UTF-8, or give --encoding"
            yield Record(number, cells, len(row), problem)
        elif (cells := tidy_cells(row)) and not (len(row) == 1 and FENCE.fullmatch(row[0])):
            yield Record(number, cells, len(row), note=note)

    def _lines(self) -> Iterator[str | None]:
        try:
            with self._path.open(encoding=self._encoding, errors=MARK_ERRORS) as file:
                for line in bounded_lines(file, MAX_TEXT_CHARACTERS):
                    yield line and line.lstrip("\ufeff")
        except OSError as error:
            raise UnreadableSourceError(self._path, error) from None
        except UnicodeError:
            raise HaloqError(f"{self._path} is not valid {self._encoding}: save it as UTF-8") from None


class _Lines:
    """Counts the lines that the reader takes, and ends a row that grows past the limit."""

    def __init__(self, lines: Iterator[str | None]) -> None:
        self._lines = lines
        self._again = False
        self._row_characters = 0
        self.count = 0
        self.latest: str | None = ""

    def begin_row(self) -> int:
        self._row_characters = 0
        return self.count + 1

    def put_back(self) -> None:
        self._again, self.count = True, self.count - 1

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if not self._again:
            self.latest = next(self._lines)
        self._again, self.count = False, self.count + 1
        self._row_characters += len(self.latest or "")
        if self.latest is None or self._row_characters > MAX_TEXT_CHARACTERS + 1:
            raise csv.Error
        return self.latest


def _declared_delimiter(line: str) -> str | None:
    declared = re.fullmatch(r'"?sep=(.)"?[\s,;]*+', line, re.IGNORECASE)
    return declared and declared[1]


def _swallowed(row: list[str], delimiter: str, first: int, last: int) -> str | None:
    """Two stray quotes make one proper cell of all that lies between them."""
    if last == first or len(row) < 2:
        return None
    lines = [line for cell in row for line in cell.split("\n")[1:]]
    if all(len(row) - 1 <= line.count(delimiter) + (line is lines[-1]) * (len(row) - 2) for line in lines):
        return f"a quoted cell runs from line {first} to {last}, and looks like rows: is a quote astray?"
    return None


def _leniently(line: str, delimiter: str) -> list[str] | None:
    """For spaces after a closing quote, and for a cell such as `"Best" ever` that was written unquoted."""
    trimmed = re.sub(rf'" ++(?={re.escape(delimiter)}|$)', '"', line)
    try:
        return next(csv.reader([trimmed], delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return None if line.count('"') % 2 else line.split(delimiter)
