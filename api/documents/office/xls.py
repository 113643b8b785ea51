"""A workbook of Excel 97 to 2003, written again as XLSX for the readers of that format."""

import io
from functools import cache
from itertools import pairwise
from typing import Any

import olefile
import xlrd
from xlsxwriter import Workbook

from haloq.api.documents.content import encrypted


def open_xls(data: bytes) -> xlrd.Book:
    # xlrd's own reader of the container follows a damaged one in circles.
    file = olefile.OleFileIO(io.BytesIO(data), raise_defects=olefile.DEFECT_INCORRECT)
    if file.exists("EncryptedPackage"):
        raise encrypted("workbook")
    data = file.openstream("Workbook" if file.exists("Workbook") else "Book").read()
    try:
        return xlrd.open_workbook(
            file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
        )
    except xlrd.XLRDError as error:
        raise encrypted("workbook") if "encrypted" in str(error) else error from None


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
