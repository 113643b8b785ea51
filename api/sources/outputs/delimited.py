"""CSV and TSV that a spreadsheet opens safely."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from haloq.api.sources.layout import Layout
from haloq.api.sources.sheet import Row

_NUMBER = re.compile(r"[-+]?(\d++[.,]?\d*+|[.,]\d++)([eE][-+]?\d++)?%?")
# Also after a semicolon or a tab, where a spreadsheet that expects another delimiter starts a cell.
_BEFORE_FORMULA = (r'(?=[\s\x00-\x1f"]*+[=+\-@\uff1d\uff0b\uff0d\uff20])', r'(?="*+[=+\-@])')
_FORMULA = re.compile(r"^{}|(?<=[;\t]){}".format(*_BEFORE_FORMULA))
_GUARD = re.compile(r"^'{}|(?<=[;\t])'{}".format(*_BEFORE_FORMULA))


@contextmanager
def delimited_writer(file: IO[bytes], layout: Layout, delimiter: str) -> Iterator[Callable[[Row], None]]:
    # Without the mark, Excel assumes a code page. A run that fails before its first row writes nothing.
    header = ["\ufeff".encode() + _line(layout.header(), delimiter)]

    def write(row: Row) -> None:
        file.write(b"".join([*header, _line(row.cells(layout), delimiter)]))
        header.clear()

    yield write
    file.writelines(header)


def unguarded(cell: str) -> str:
    """The text of a cell that was kept from being a formula."""
    return _GUARD.sub("", cell)


def _line(cells: list[str], delimiter: str) -> bytes:
    texts = (cell.replace("\0", "\ufffd") for cell in cells)
    line = io.StringIO()
    guarded = (text if _NUMBER.fullmatch(text) else _FORMULA.sub("'", text) for text in texts)
    csv.writer(line, delimiter=delimiter).writerow(guarded)
    return line.getvalue().encode(errors="backslashreplace")
