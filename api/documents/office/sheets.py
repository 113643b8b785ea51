"""An Excel workbook, sheet by sheet, with its numbers as they are shown."""

import io
from collections.abc import Iterator

import olefile
import xlrd

from haloq.api.documents.content import Note, Piece, Reading, encrypted, unsupported
from haloq.api.documents.notation import COMMENTS, Mark, font_mark, marked
from haloq.api.documents.office.blocks import Sheet, Writer, parse
from haloq.api.documents.office.package import Element, Package, attribute, is_on, sibling_kind

HIDDEN_CELLS = Note("hidden rows or columns are left out")
DRAWINGS = Note("pictures, charts or text boxes are left out")
_POSITIONS = {"superscript": Mark.RAISED, "subscript": Mark.LOWERED}
_XLS_DRAWING = b"\0\0\x10\xf0\x12\0\0\0"  # heads the record that ties a shape to its cells

Marks = list[Mark | None]


def read_workbook(data: bytes, reading: Reading) -> Iterator[Piece]:
    if data.startswith(b"PK"):
        package = Package(data)
        sheets = list(_xlsx_sheets(package))
        data = package.packed()
    else:
        sheets = list(_xls_sheets(data))
        if _XLS_DRAWING in data:
            yield DRAWINGS
    yield from Writer(parse(data, "xlsx")).sheets(sheets)


def _xlsx_sheets(package: Package) -> Iterator[Sheet]:
    main = package.main_part("xl/workbook.xml")
    if main.endswith(".bin"):
        raise unsupported("a binary workbook: save it as XLSX")
    strings = [item for part in package.parts(main, "sharedStrings") for item in part]
    for item in strings:
        _mark_runs(item)
    styles = []
    for part in package.parts(main, "styles"):
        fonts = [_marks(font) for font in part.iterfind("{*}fonts/{*}font")] or [[]]
        styles = [
            fonts[int(style.get("fontId", 0)) % len(fonts)] for style in part.iterfind("{*}cellXfs/{*}xf")
        ]
    marked_styles = {str(index): marks for index, marks in enumerate(styles) if any(marks)}
    links = package.links(main)
    for entry in package.xml(main).iterfind("{*}sheets/{*}sheet"):
        name, shown = links[attribute(entry, "id")], entry.get("state", "visible") == "visible"
        notes = set(_rewrite(package.xml(name), strings, marked_styles)) if shown else set()
        notes |= {COMMENTS} if package.links(name, "/comments") else set()
        yield Sheet(entry.get("name", ""), shown, sorted(notes, key=lambda note: note.text))


def _rewrite(sheet: Element, strings: list[Element], styles: dict[str, Marks]) -> Iterator[Note]:
    if any(line.get("hidden") in ("1", "true") for line in sheet.iter("{*}row", "{*}col")):
        yield HIDDEN_CELLS
    if sheet.find("{*}drawing") is not None or sheet.find("{*}oleObjects") is not None:
        yield DRAWINGS
    for item in sheet.iter("{*}is"):
        _mark_runs(item)
    for cell in list(sheet.iter("{*}c")):
        if (marks := styles.get(cell.get("s", "0"))) and len(cell):
            value = cell.findtext("{*}v") or ""
            item = strings[int(value)] if cell.get("t") == "s" else cell
            if item.find(".//{*}rPr") is None:  # runs have fonts of their own
                _set_text(
                    cell, marked("".join(text.text or "" for text in item.iter("{*}t")) or value, *marks)
                )
    for formula in list(sheet.iter("{*}f")):
        owner, result = formula.getparent(), formula.getnext()
        if owner is None or "r" not in owner.attrib:
            continue
        if result is None or not (result.text or owner.get("t") == "str"):
            _set_text(owner, f"={formula.text or ''}")
            yield Note("formulas that were saved without their results are shown as formulas")


def _marks(font: Element | None) -> Marks:
    if font is None:
        return []
    name = attribute(next(font.iterchildren("{*}name", "{*}rFont"), None), "val")
    position = _POSITIONS.get(attribute(font.find("{*}vertAlign"), "val"))
    return [font_mark(name), position, Mark.STRUCK if is_on(font.find("{*}strike")) else None]


def _mark_runs(item: Element) -> None:
    for text in item.iterfind("{*}r/{*}t"):
        text.text = marked(text.text or "", *_marks(text.getprevious()))


def _set_text(cell: Element, text: str) -> None:
    cell.set("t", "inlineStr")
    cell[:] = [sibling_kind(cell, "is")]
    cell[0].append(sibling_kind(cell, "t", text))


def _xls_sheets(data: bytes) -> Iterator[Sheet]:
    """This format cannot be rewritten, so a note names the cells whose looks change their meaning."""
    # xlrd's own reader of the container follows a damaged one in circles.
    file = olefile.OleFileIO(io.BytesIO(data), raise_defects=olefile.DEFECT_INCORRECT)
    data = file.openstream("Workbook" if file.exists("Workbook") else "Book").read()
    try:
        book = xlrd.open_workbook(
            file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
        )
    except xlrd.XLRDError as error:
        raise encrypted("workbook") if "encrypted" in str(error) else error from None
    odd = {
        font.font_index
        for font in book.font_list
        if font.struck_out or font.escapement or font_mark(font.name)
    }
    for sheet in book.sheets():
        notes = [COMMENTS] if sheet.cell_note_map else []
        if any(line.hidden for line in (*sheet.rowinfo_map.values(), *sheet.colinfo_map.values())):
            notes.append(HIDDEN_CELLS)
        cells = [
            xlrd.cellname(row, column)
            for row in range(sheet.nrows if odd else 0)
            for column, cell in enumerate(sheet.row(row))
            if cell.value != ""
            if book.xf_list[cell.xf_index].font_index in odd
            or any(font in odd for _, font in sheet.rich_text_runlist_map.get((row, column), ()))
        ]
        if cells:
            named = ", ".join(cells[:10]) + (f" and {len(cells) - 10:,} more" if len(cells) > 10 else "")
            notes.append(
                Note(f"raised, struck-out or symbol text in {named} is read as plain: save the file as XLSX")
            )
        yield Sheet(sheet.name, not sheet.visibility, notes)
