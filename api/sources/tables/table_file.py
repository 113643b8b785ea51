"""A table's columns and rows, whatever its format: under a title, without a header, or joined to another."""

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from haloq.api.documents.stamps import FileStamp
from haloq.api.sources.layout import Kind
from haloq.api.sources.tables.delimited import DelimitedFile
from haloq.api.sources.tables.header import SAMPLE_ROWS, find_header, holds_values, named
from haloq.api.sources.tables.records import Record
from haloq.api.wire.errors import HaloqError
from haloq.api.wire.source import UnreadableSourceError

MAX_COLUMNS = 16_384
SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xls", ".parquet")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_TOTALS = ("total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TableOptions:
    encoding: str | None = None
    sheet: str | None = None
    header_row: int | None = None  # its line. 0 if there is none


class TableFile:
    def __init__(self, path: Path, wanted: Collection[str], options: TableOptions) -> None:
        """`wanted` names columns that the table should have, which helps to find its header."""
        self._path, self._stamp = path, FileStamp(path)
        self.kinds: list[Kind] = []  # of the columns, if the file has types
        self._records: Iterable[Record]
        head = _head(path)
        if options.sheet is not None and head not in _WORKBOOKS:
            raise HaloqError(f"--sheet is for a workbook, and {path} is none")
        if head == b"PAR1" or path.suffix.lower() == ".parquet":
            from haloq.api.sources.tables.parquet import ParquetFile

            self._records = parquet = ParquetFile(path)
            self._header, self.kinds = next(iter(parquet)), parquet.kinds
        elif head in _WORKBOOKS:
            from haloq.api.sources.tables.workbook import WorkbookFile

            self._records = workbook = WorkbookFile(path, options.sheet, wanted)
            self._header = self._find_header(wanted, options.header_row)
            self.kinds = workbook.kinds_below(self._header.line)
        else:
            self._records = DelimitedFile(path, wanted, options.encoding)
            self._header = self._find_header(wanted, options.header_row)
        self._places = self._used_places()
        names = self._header.cells + [""] * self._header.width
        self.columns = [names[at] or f"column {at + 1}" for at in self._places]
        self.kinds = [self.kinds[at] for at in self._places] if self.kinds else []

    def __iter__(self) -> Iterator[Record]:
        """With a cell for each column at most, unless the row has too many."""
        last = self._places[-1] + 1 if self._places else 0
        for record in self._rows():
            if last > len(self._places):
                cells = [record.cells[at] for at in self._places if at < len(record.cells)] + record.cells[
                    last:
                ]
                record = replace(record, cells=cells, width=sum(at < record.width for at in self._places))
            if record.width > self._header.width and len(record.cells) > len(self._header.cells):
                problem = (
                    f"the row has {len(record.cells)} cells and the header {len(self._header.cells)}: "
                    "put quotes around a cell that holds the delimiter"
                )
                record = replace(record, problem=record.problem or problem)
            if len(record.cells) > 1 and record.cells[0].lower().rstrip(":") in _TOTALS:
                record = replace(record, note="this looks like a row of totals")
            yield record

    def _rows(self) -> Iterator[Record]:
        """Tables that were joined repeat the header."""
        for record in self._stamp.guard(self._records):
            repeats_header = record.cells == self._header.cells and len(record.cells) > 1
            if record.line > self._header.line and not repeats_header:
                yield record

    def _find_header(self, wanted: Collection[str], line: int | None) -> Record:
        records = list(islice(self._records, SAMPLE_ROWS))
        if not records:
            raise HaloqError(f"{self._path} is empty")
        if line == 0:
            return Record(0, [], max(record.width for record in records))
        if line:
            header = next((record for record in self._records if record.line >= line), None)
            if header is None or header.line > line:
                raise HaloqError(f"--header-row {line}: no row of {self._path} begins there")
        else:
            header = find_header(records, wanted)
        if header.problem:
            raise HaloqError(
                f"{self._path}, line {header.line}, which should be the header: {header.problem}"
            )
        below = [record for record in records if record.line > header.line]
        if not line and not named(header, wanted) and below and holds_values(header, below):
            message = (
                "%s: line %d looks like a row, so the table is read with no header. If it is one, give %s"
            )
            _log.warning(message, self._path, header.line, f"--header-row {header.line}")
            return Record(0, [], max(header.width, *(record.width for record in below[:1])))
        if not line and header is not records[0]:
            _log.warning(
                "%s: the header is on line %d, and what is above is left out", self._path, header.line
            )
        elif not line and not wanted and len(header.cells) == 1 and " " in header.cells[0]:
            message = "%s: %r is taken for the header. If there is none, give --header-row 0"
            _log.warning(message, self._path, header.cells[0][:60])
        return header

    def _used_places(self) -> list[int]:
        """A column without a name counts only if a row uses it."""
        header = self._header
        if header.width > MAX_COLUMNS:
            raise HaloqError(f"{self._path} has {header.width:,} columns, and the limit is {MAX_COLUMNS:,}")
        unused = {at for at in range(header.width) if at >= len(header.cells) or not header.cells[at]}
        for record in self._rows() if unused else ():
            if record.width <= header.width or len(record.cells) <= len(header.cells):
                unused.difference_update(at for at, cell in enumerate(record.cells) if cell)
            if not unused:
                break
        return [at for at in range(header.width) if at not in unused]


def _head(path: Path) -> bytes:
    try:
        if path.is_fifo():
            raise HaloqError(f"{path} is a pipe, and a table must be a file")
        with path.open("rb") as file:
            head = file.read(4)
    except OSError as error:
        raise UnreadableSourceError(path, error) from None
    if path.suffix.lower() == ".xls" and head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"<"):
        raise HaloqError(f"{path} is HTML or XML under the name of a workbook: save it as XLSX or CSV")
    if head.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zX")):
        raise HaloqError(f"{path} is compressed: unpack it first")
    return head
