"""XLSX with typed cells, a frozen header and a filter. Rows wait on disk until the file is closed."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime
from typing import IO, Any

from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError

from haloq.api.sources.layout import Column, Layout
from haloq.api.sources.outputs.typed import Value, typed
from haloq.api.sources.sheet import Row
from haloq.api.wire.errors import HaloqError

# Excel's limits.
MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384
MAX_CELL_UNITS = 32_767  # of UTF-16
_MOST_DIGITS = 15
_FIRST_DAY = (1900, 3, 1)

RESULTS, LONG_CELLS = "Results", "Long cells"
_CUT_MARK = f" [cut: the sheet {LONG_CELLS} has all of it]"


@contextmanager
def workbook_writer(file: IO[bytes], layout: Layout) -> Iterator[Callable[[Row], None]]:
    columns = layout.all_columns()
    if len(columns) > MAX_COLUMNS:
        raise HaloqError(f"{len(columns):,} columns are over Excel's {MAX_COLUMNS:,}: write CSV or Parquet")
    with tempfile.TemporaryDirectory(prefix="haloq-") as folder:
        book = Workbook(file, {"constant_memory": True, "tmpdir": folder, "use_zip64": True})
        results = _Table(book, RESULTS, columns)
        results.begin_sheet()
        long_cells = _Table(book, LONG_CELLS, [columns[0], Column("column", "text"), Column("text", "text")])

        def write(row: Row) -> None:
            cells = row.cells(layout)
            notes: list[str] = []
            for at, column in enumerate(columns):
                if at == len(columns) - 1:  # first, since the notes themselves may be cut
                    cells[at] = "\n".join([*notes, *row.notes])
                if len(cells[at]) > MAX_CELL_UNITS // 6 and len(pieces := _pieces(cells[at])) > 1:
                    for piece in pieces:
                        long_cells.add([row.key, column.name, piece])
                    cells[at] = pieces[0][: -len(_CUT_MARK)] + _CUT_MARK
                    notes.append(
                        f"{column.name}: too long for a cell, so the sheet {LONG_CELLS} has it whole"
                    )
            results.add(cells)

        def write_or_name_the_disk(row: Row) -> None:
            try:
                write(row)
            except OSError as error:  # the output's own disk is not to blame
                message = f"a workbook's rows wait in {folder}: {error.strerror}. Set TMPDIR to another disk"
                raise OSError(error.errno, message) from None

        try:
            yield write_or_name_the_disk
            results.end_sheet()
            long_cells.end_sheet()
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None
        finally:
            for sheet in book.worksheets():
                with suppress(OSError):
                    sheet.row_data_fh.close()


class _Table:
    """Goes on in a further sheet when one is full."""

    def __init__(self, book: Workbook, name: str, columns: Sequence[Column]) -> None:
        self._book, self._name, self._columns = book, name, columns
        self._bold = book.add_format({"bold": True})
        self._day = book.add_format({"num_format": "yyyy-mm-dd"})
        self._moment = book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        self._sheet: Any = None
        self._sheets = self._rows = 0

    def begin_sheet(self) -> None:
        self.end_sheet()
        self._sheets, self._rows = self._sheets + 1, 0
        self._sheet = self._book.add_worksheet(self._name + f" {self._sheets}" * (self._sheets > 1))
        self._sheet.freeze_panes(1, 1)
        for at, (name, kind) in enumerate(self._columns):
            least = {"text": 30, "datetime": 20}.get(kind, 12)
            self._sheet.set_column(at, at, min(max(least, len(name) + 4), 60))
            self._sheet.write_string(0, at, _pieces(name)[0], self._bold)
        self._rows = 1

    def end_sheet(self) -> None:
        if self._sheet:
            self._sheet.autofilter(0, 0, self._rows - 1, len(self._columns) - 1)

    def add(self, cells: Sequence[str]) -> None:
        if not self._sheet or self._rows == MAX_ROWS:
            self.begin_sheet()
        for at, (text, column) in enumerate(zip(cells, self._columns, strict=True)):
            self._put(at, typed(text, column.kind), text)
        self._rows += 1

    def _put(self, at: int, value: Value, text: str) -> None:
        if isinstance(value, bool):
            self._sheet.write_boolean(self._rows, at, value)
        elif isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**_MOST_DIGITS):
            self._sheet.write_number(self._rows, at, value)
        elif isinstance(value, date) and (value.year, value.month, value.day) >= _FIRST_DAY:
            style = self._moment if isinstance(value, datetime) else self._day
            self._sheet.write_datetime(self._rows, at, value, style)
        elif value is not None:
            self._sheet.write_string(self._rows, at, value if isinstance(value, str) else text)


def _pieces(text: str) -> list[str]:
    """Each fits a cell, and none ends within a character."""
    units = text.encode(errors="backslashreplace").decode().encode("utf-16-le")
    pieces, start = [], 0
    while start < len(units):
        pieces.append(units[start : start + 2 * MAX_CELL_UNITS].decode("utf-16-le", "ignore"))
        start += len(pieces[-1].encode("utf-16-le"))
    return pieces or [""]
