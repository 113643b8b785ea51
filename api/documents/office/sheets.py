"""An Excel workbook, sheet by sheet, with its numbers as they are shown."""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from haloq.api.documents.content import Note, Piece, Reading, unsupported
from haloq.api.documents.notation import (
    COMMENTS,
    HIDDEN_TEXT,
    WHITE_TEXT,
    Mark,
    cell_marks,
    font_mark,
    marked,
)
from haloq.api.documents.office.blocks import Sheet, Writer, parse
from haloq.api.documents.office.package import Element, Package, attribute, is_on, sibling_kind
from haloq.api.documents.office.xls import as_xlsx, extras_of, open_xls

HIDDEN_CELLS = Note("hidden rows or columns are left out")
DRAWINGS = Note("pictures, charts or text boxes are left out")
CONDITIONAL_STRIKE = Note("a conditional format may strike out cells, which are read as if it did not")
_XLS_DRAWING = b"\0\0\x10\xf0\x12\0\0\0"  # heads the record that ties a shape to its cells
_LOOKS = re.compile(r"\[(?:[a-z]{3,}|color ?\d+)\]|[_*].|\\? ", re.I)  # a number format's colours and spacing
_PRINT_CODES = re.compile(r'&"[^"]*"|&K\w{6}|&\d+|&.|(?:page|of)\b|\W', re.I)

Marks = list[Mark | None]


class _Style(NamedTuple):
    marks: Marks
    number_format: int | str  # the number of a built-in one, or its code
    is_white: bool

    @property
    def is_blank(self) -> bool:
        """As the format `;;;` is, which hides a value."""
        return not str(self.number_format).strip(";")


def read_workbook(data: bytes, reading: Reading) -> Iterator[Piece]:
    if data.startswith(b"PK"):
        sheets, data = _rewritten(data)
    else:
        yield from [DRAWINGS] if _XLS_DRAWING in data else []
        sheets, data = _xls_sheets(data)
    yield from Writer(parse(data, "xlsx")).sheets(sheets)


def margin_notes(texts: Iterable[str]) -> list[Note]:
    """A header or footer that only numbers the pages says nothing."""
    has_words = any(_PRINT_CODES.sub("", text) for text in texts)
    return [Note("the header or footer for printing is left out")] if has_words else []


def _rewritten(data: bytes) -> tuple[list[Sheet], bytes]:
    package = Package(data)
    return list(_xlsx_sheets(package)), package.packed()


def _xlsx_sheets(package: Package) -> Iterator[Sheet]:
    main = package.main_part("xl/workbook.xml")
    if main.endswith(".bin"):
        raise unsupported("a binary workbook: save it as XLSX")
    strings = [item for part in package.parts(main, "sharedStrings") for item in part]
    for item in strings:
        _mark_runs(item)
    styles = [style for part in package.parts(main, "styles") for style in _styles(part)]
    odd_styles = {
        str(at): style
        for at, style in enumerate(styles)
        if any(style.marks) or style.is_white or style.is_blank
    }
    changes = [each for part in package.parts(main, "styles") for each in part.iterfind("{*}dxfs/{*}dxf")]
    striking = {str(at) for at, change in enumerate(changes) if is_on(change.find("{*}font/{*}strike"))}
    is_1904 = attribute(package.xml(main).find("{*}workbookPr"), "date1904") in ("1", "true")
    epoch = datetime(1904, 1, 1) if is_1904 else datetime(1899, 12, 30)
    links = package.links(main)
    for entry in package.xml(main).iterfind("{*}sheets/{*}sheet"):
        name, shown = links[attribute(entry, "id")], entry.get("state", "visible") == "visible"
        notes = set(_rewrite(package.xml(name), strings, odd_styles, epoch)) if shown else set()
        for rule in package.xml(name).iter("{*}cfRule") if shown else ():
            if rule.get("dxfId") in striking or is_on(rule.find("{*}dxf/{*}font/{*}strike")):
                notes.add(CONDITIONAL_STRIKE)
        notes |= {COMMENTS} if package.links(name, "/comments") else set()
        yield Sheet(entry.get("name", ""), shown, sorted(notes, key=lambda note: note.text))


def _styles(part: Element) -> Iterator[_Style]:
    fonts: list[Element | None] = [*part.iterfind("{*}fonts/{*}font")] or [None]
    codes = {}
    for each in part.iterfind("{*}numFmts/{*}numFmt"):
        each.set("formatCode", code := _signed(each.get("formatCode", "")))
        codes[each.get("numFmtId")] = code
    for style in part.iterfind("{*}cellXfs/{*}xf"):
        font, number = fonts[int(style.get("fontId", 0)) % len(fonts)], style.get("numFmtId", "0")
        colour = dict(next(iter(() if font is None else font.iterfind("{*}color")), part).items())
        is_white = colour.get("rgb", "")[-6:] == "FFFFFF" or colour == {"theme": "0"}
        yield _Style(
            _marks(font), codes.get(number) or int(number), is_white and style.get("fillId", "0") == "0"
        )


def _signed(code: str) -> str:
    """A format may tell a negative number by its colour alone, which text does not have."""
    sections = code.split(";")
    plain = [_LOOKS.sub("", section) for section in sections[:2]]
    if len(plain) == 2 and plain[0] and plain[0] == plain[1]:
        sections[1] = "-" + plain[0]
    return ";".join(sections)


def _shown(stored: str, number_format: int | str, epoch: datetime) -> str:
    """A number that gets a mark becomes text, which anydoc no longer formats."""
    from haloq.api.documents.office.cell_values import NumberFormat, built_in_code

    code = built_in_code(number_format) if isinstance(number_format, int) else number_format
    return NumberFormat.of(code).show(stored, epoch)[0]


def _rewrite(
    sheet: Element, strings: list[Element], styles: dict[str, _Style], epoch: datetime
) -> Iterator[Note]:
    if any(line.get("hidden") in ("1", "true") for line in sheet.iter("{*}row", "{*}col")):
        yield HIDDEN_CELLS
    if sheet.find("{*}drawing") is not None or sheet.find("{*}oleObjects") is not None:
        yield DRAWINGS
    yield from margin_notes(each.text or "" for each in sheet.iterfind("{*}headerFooter/*"))
    for item in sheet.iter("{*}is"):
        _mark_runs(item)
    for cell in list(sheet.iter("{*}c")):
        if not (style := styles.get(cell.get("s", "0"))) or not len(cell):
            continue
        if style.is_white and sheet.find("{*}tableParts") is None:  # a table's own style fills its header
            yield WHITE_TEXT
        if style.is_blank:
            cell[:] = []
            yield HIDDEN_TEXT
            continue
        value = cell.findtext("{*}v") or ""
        item = strings[int(value)] if cell.get("t") == "s" else cell
        if any(style.marks) and item.find(".//{*}rPr") is None:  # runs have fonts of their own
            if value and cell.get("t", "n") == "n":
                value = _shown(value, style.number_format, epoch)
            elif cell.get("t") == "b":
                value = "TRUE" if value == "1" else "FALSE"
            _set_text(
                cell, marked("".join(text.text or "" for text in item.iter("{*}t")) or value, *style.marks)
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
    return cell_marks(name, attribute(font.find("{*}vertAlign"), "val"), is_on(font.find("{*}strike")))


def _mark_runs(item: Element) -> None:
    for text in item.iterfind("{*}r/{*}t"):
        text.text = marked(text.text or "", *_marks(text.getprevious()))


def _set_text(cell: Element, text: str) -> None:
    cell.set("t", "inlineStr")
    cell[:] = [sibling_kind(cell, "is")]
    cell[0].append(sibling_kind(cell, "t", text))


def _xls_sheets(data: bytes) -> tuple[list[Sheet], bytes]:
    """This format cannot be edited, so it is converted if the looks of some text change its meaning."""
    book, sheets = open_xls(data), []
    codes = [book.format_map[looks.format_key].format_str or "General" for looks in book.xf_list]
    blank = {at for at, code in enumerate(codes) if not code.strip(";")}
    for sheet, extras in zip(book.sheets(), extras_of(data, book), strict=True):
        notes = [COMMENTS] if sheet.cell_note_map else []
        notes += margin_notes(extras.margins) + [CONDITIONAL_STRIKE] * extras.strikes_on_condition
        if any(line.hidden for line in (*sheet.rowinfo_map.values(), *sheet.colinfo_map.values())):
            notes.append(HIDDEN_CELLS)
        cells = (cell for row in sheet.get_rows() for cell in row) if blank else ()
        notes += [HIDDEN_TEXT] if any(cell.xf_index in blank and cell.value != "" for cell in cells) else []
        sheets.append(Sheet(sheet.name, not sheet.visibility, notes))
    if any(font.struck_out or font.escapement or font_mark(font.name) for font in book.font_list) or any(
        _signed(code) != code for code in codes
    ):
        return sheets, _rewritten(as_xlsx(book))[1]
    return sheets, data
