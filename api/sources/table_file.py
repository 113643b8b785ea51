"""CSV and TSV, as people really save them: any delimiter and encoding, a title on top, empty rows."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from haloq.api.documents.content import MAX_TEXT_CHARACTERS
from haloq.api.documents.encodings import find_encoding, tidy
from haloq.api.wire.errors import HaloqError, RequestError
from haloq.api.wire.source import UnreadableSourceError

HEADER_ROWS = 100  # the header is among the first so many rows
_DELIMITERS = ",;\t|"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    line: int
    cells: list[str]  # without the empty ones at the end
    width: int  # with them
    problem: str | None = None


def column_key(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


class TableFile:
    def __init__(self, path: Path, wanted: Collection[str], encoding: str | None) -> None:
        """`wanted` names columns that the table should have, which helps to find its header."""
        self._path = path
        csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARACTERS))
        self._encoding = self._find_encoding(encoding)
        keys = set(map(column_key, wanted))
        choices = [(*self._find_header(delimiter, keys), delimiter) for delimiter in self._delimiters()]
        _, self._header, self._delimiter = max(choices, key=lambda choice: choice[0])
        if next(self._records(self._delimiter)) != self._header:
            _log.warning(
                "%s: the header is on line %d, and what is above is left out", path, self._header.line
            )
        self.columns = [name or f"column {at}" for at, name in enumerate(self._header.cells, start=1)]

    def __iter__(self) -> Iterator[Record]:
        """The rows under the header. Tables that were joined repeat it."""
        for record in self._records(self._delimiter):
            repeats_header = record.cells == self._header.cells and len(record.cells) > 1
            if record.line > self._header.line and not repeats_header:
                yield record

    def _find_encoding(self, legacy: str | None) -> str:
        try:
            with self._path.open("rb") as file:
                if not file.seekable():
                    raise HaloqError(f"{self._path} is a pipe, and a table must be a file")
                if file.read(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                    raise HaloqError(f"{self._path} is a workbook or an archive: save the sheet as CSV")
                encoding = find_encoding(file, legacy)
        except OSError as error:
            raise UnreadableSourceError(self._path, error) from None
        except RequestError as error:
            raise HaloqError(f"cannot read {self._path} as a table: {error}") from None
        if encoding.guessed:
            _log.warning("%s is %s", self._path, encoding.note)
        return encoding.name

    def _delimiters(self) -> str:
        """In order of preference. Excel may name it in the first line."""
        if declared := re.fullmatch(r'"?sep=(.)"?\s*', next(self._lines(), ""), re.IGNORECASE):
            return declared[1]
        return _DELIMITERS if self._path.suffix.lower() == ".csv" else "\t" + _DELIMITERS

    def _find_header(self, delimiter: str, wanted: set[str]) -> tuple[tuple[float, ...], Record]:
        """With a measure of how well the delimiter explains the table."""
        records = list(islice(self._records(delimiter), 2 * HEADER_ROWS))
        if not records:
            raise HaloqError(f"{self._path} is empty")
        candidates = records[:HEADER_ROWS]
        usual_width = max(Counter(record.width for record in records).items(), key=lambda item: item[::-1])[0]
        filled = max(sum(map(bool, record.cells)) for record in records if record.width == usual_width)

        def named(record: Record) -> int:
            return len(wanted.intersection(map(column_key, record.cells)))

        def spans_the_table(record: Record) -> bool:
            """A title does not, though a spreadsheet pads it with empty cells."""
            names = sum(map(bool, record.cells[1:])) + 1  # an index column has no name
            return names > filled / 2 and len(record.cells) >= filled

        header = max(candidates, key=lambda record: (named(record), spans_the_table(record)))
        rows = [record for record in records if record.line > header.line]
        fitting = sum(not row.problem and len(row.cells) <= len(header.cells) <= row.width for row in rows)
        fit = fitting / len(rows) if rows else 0.0
        # In a table of one column, a row that happens to hold the delimiter must not pass for the header.
        believable = (
            fit >= 0.5 if wanted or header is records[0] else fit > 0.8 and len(rows) >= len(records) / 4 - 1
        )
        is_split = len(header.cells) > 1 and (believable or len(records) == 1)
        return (named(header), is_split, fit, len(header.cells)), header

    def _records(self, delimiter: str) -> Iterator[Record]:
        lines = _Lines(self._lines())
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        while True:
            first, lines.latest = lines.count + 1, []
            try:
                row = next(reader, None)
            except csv.Error:
                row = _leniently(lines.latest, delimiter)
                if row is None:
                    span = f", and runs on to line {lines.count}" if lines.count > first else ""
                    yield Record(first, [], 0, f'a quoted cell has no proper closing "{span}')
                    continue
            if row is None:
                return
            cells = [tidy(cell) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (first == 1 and lines.latest[0].lower().lstrip('"').startswith("sep=")):
                yield Record(first, cells, len(row))

    def _lines(self) -> Iterator[str]:
        try:
            with self._path.open(encoding=self._encoding) as file:
                while line := file.readline(MAX_TEXT_CHARACTERS):
                    if len(line) == MAX_TEXT_CHARACTERS:
                        raise HaloqError(f"{self._path} has a line of over {len(line):,} characters")
                    yield line.lstrip("\ufeff")
        except OSError as error:
            raise UnreadableSourceError(self._path, error) from None
        except UnicodeError:
            raise HaloqError(f"{self._path} is not valid {self._encoding}: save it as UTF-8") from None


class _Lines:
    """Remembers the lines of the row that is being read."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self.count = 0
        self.latest: list[str] = []

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.count += 1
            self.latest.append(line)
            yield line


def _leniently(lines: list[str], delimiter: str) -> list[str] | None:
    """For spaces after a closing quote, and for a cell such as `"Best" ever` that was written unquoted."""
    if len(lines) > 1 or lines[0].count('"') % 2:
        return None
    trimmed = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', lines[0])
    try:
        return next(csv.reader([trimmed], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return lines[0].split(delimiter)
