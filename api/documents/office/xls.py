"""A workbook of Excel 97 to 2003, written again as XLSX for the readers of that format."""

import io
import struct
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import olefile
import xlrd
from xlsxwriter import Workbook

from haloq.api.documents.content import encrypted

_START, _END, _SHEET, _HEADER, _FOOTER, _CONDITION = 0x809, 0xA, 0x85, 0x14, 0x15, 0x1B1  # kinds of record


class Extras(NamedTuple):
    """What xlrd skips of a sheet."""

    margins: list[str]  # the header and footer for printing
    strikes_on_condition: bool


def _stream(data: bytes) -> bytes:
    # xlrd's own reader of the container follows a damaged one in circles.
    file = olefile.OleFileIO(io.BytesIO(data), raise_defects=olefile.DEFECT_INCORRECT)
    if file.exists("EncryptedPackage"):
        raise encrypted("workbook")
    return bytes(file.openstream("Workbook" if file.exists("Workbook") else "Book").read())


def open_xls(data: bytes) -> xlrd.Book:
    data = _stream(data)
    try:
        return xlrd.open_workbook(
            file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
        )
    except xlrd.XLRDError as error:
        raise encrypted("workbook") if "encrypted" in str(error) else error from None


def extras_of(data: bytes, book: xlrd.Book) -> Iterator[Extras]:
    """For each of the book's sheets."""
    stream = _stream(data)
    for entry in (body for kind, body in _records(stream, 0) if kind == _SHEET and not body[5]):
        margins, strikes = [], False
        for kind, body in _records(stream, int.from_bytes(entry[:4], "little")):
            if kind in (_HEADER, _FOOTER) and body:
                start = 3 if book.biff_version >= 80 else 1
                is_wide = start == 3 and any(body[2:3])
                margins.append(body[start:].decode("utf-16-le" if is_wide else "latin-1", "replace"))
            strikes |= kind == _CONDITION and _strikes(body)
        yield Extras(margins, strikes)


def _records(stream: bytes, at: int) -> Iterator[tuple[int, bytes]]:
    """Of the part that starts there, with its charts."""
    depth = 0
    while at + 4 <= len(stream):
        kind, size = struct.unpack_from("<HH", stream, at)
        if not (depth := depth + (kind == _START) - (kind == _END)):
            return
        yield kind, stream[at + 4 : (at := at + 4 + size)]


def _strikes(condition: bytes) -> bool:
    """See DXFN in [MS-XLS]: a number format may come before the font."""
    parts, is_custom, size = struct.unpack_from("<9xBBxH", condition.ljust(14, b"\0"))
    font = condition[12 + ((size if is_custom & 1 else 2) if parts & 2 else 0) :]
    return bool(parts & 4 and len(font) > 88 and font[68] & ~font[88] & 0x80)


def as_xlsx(book: xlrd.Book) -> bytes:
    """With its values, their formats and fonts, and what is hidden or merged."""
    new = Workbook(file := io.BytesIO(), {"in_memory": True, "date_1904": bool(book.datemode)})

    @cache
    def style(font_index: int, number_format: str = "General") -> Any:
        font = book.font_list[font_index]
        looks = {"font_name": font.name, "font_strikeout": font.struck_out, "font_script": font.escapement}
        return new.add_format(looks | {"num_format": number_format})

    for sheet in book.sheets():
        copy = new.add_worksheet(sheet.name)
        copy.hidden = int(bool(sheet.visibility))
        copy.merge = [[top, left, end - 1, right - 1] for top, end, left, right in sheet.merged_cells]
        for at in (at for at, line in sheet.rowinfo_map.items() if line.hidden):
            copy.set_row(at, options={"hidden": True})
        for at in (at for at, line in sheet.colinfo_map.items() if line.hidden):
            copy.set_column(at, at, options={"hidden": True})
        for row in range(sheet.nrows):
            for column, cell in enumerate(sheet.row(row)):
                looks = book.xf_list[cell.xf_index]
                own = style(looks.font_index, book.format_map[looks.format_key].format_str or "General")
                fonts = {0: looks.font_index} | dict(sheet.rich_text_runlist_map.get((row, column), ()))
                runs = [
                    (style(fonts[start]), cell.value[start:end])
                    for start, end in (pairwise([*fonts, None]) if len(fonts) > 1 else ())
                    if cell.value[start:end]
                ]
                if len(runs) > 1:
                    copy.write_rich_string(row, column, *(each for run in runs for each in run))
                elif cell.value != "":
                    write = copy.write_string if cell.ctype == xlrd.XL_CELL_TEXT else copy.write
                    write(row, column, _value(cell), runs[0][0] if runs else own)
    new.worksheet_meta.activesheet = next(
        (at for at, each in enumerate(book.sheets()) if not each.visibility), 0
    )
    new.close()
    return file.getvalue()


def _value(cell: xlrd.sheet.Cell) -> Any:
    if cell.ctype == xlrd.XL_CELL_ERROR:
        return xlrd.error_text_from_code.get(cell.value, "#N/A")
    return bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value
