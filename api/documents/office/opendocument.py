"""OpenDocument text, spreadsheets and presentations."""

import copy
import re
from collections.abc import Iterator

from haloq.api.documents.content import Note, Piece, Reading, encrypted
from haloq.api.documents.notation import (
    CHANGES,
    COMMENTS,
    HIDDEN_TEXT,
    OBJECTS,
    WHITE_TEXT,
    Mark,
    bullet_ticks,
    font_mark,
    marked,
    tick,
)
from haloq.api.documents.office.blocks import SLIDE, Sheet, Writer, parse
from haloq.api.documents.office.package import Element, Package, attribute, local_name, replace, sibling_kind
from haloq.api.documents.office.sheets import CONDITIONAL_STRIKE, DRAWINGS, HIDDEN_CELLS, margin_notes
from haloq.api.documents.office.slides import SPEAKER_NOTES

_TEXT, _DRAW, _PRESENTATION = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("text", "drawing", "presentation")
)
_CELLS = ("{*}table-cell", "{*}covered-table-cell")
_PRINT_FIELDS = ("sheet-name", "page-number", "page-count", "date", "time", "title", "file-name")
_UNSIGNED = re.compile(r"[^-\u2212\u2013(1-9]*+[1-9][^-\u2212\u2013(]*+")

Style = dict[str, str]


def read_opendocument(data: bytes, reading: Reading) -> Iterator[Piece]:
    package = Package(data)
    if "META-INF/manifest.xml" in package.names and package.xml("META-INF/manifest.xml").findall(
        ".//{*}encryption-data"
    ):
        raise encrypted("document")
    content = package.xml("content.xml")
    parts = [package.xml("styles.xml"), content] if "styles.xml" in package.names else [content]
    styles, body = _Styles(parts), content.findall("{*}body/*")[0]
    kind = local_name(body)
    if kind == "text":
        margins = [
            each for each in parts[0].iterfind(".//{*}master-page/*") if attribute(each, "display") != "false"
        ]
        for margin in {"".join(map(str, margin.itertext())): margin for margin in margins}.values():
            body.extend(map(copy.deepcopy, margin))
    yield from _replace_specials(body)
    _tick_bullets(parts, body, styles)
    _sign_numbers(body)
    _mark(body, styles, {})
    if kind == "text" and any(map(styles.is_white, body.iterfind(f"{_TEXT}*"))):
        yield WHITE_TEXT
    if kind == "spreadsheet":
        sheets = [_sheet(table, styles) for table in body.iterchildren("{*}table")]
        yield from Writer(parse(package.packed(), "ods"), _no_marks).sheets(sheets)
    elif kind == "presentation":
        shown = [_begin_slide(page, styles) for page in body.iterchildren(f"{_DRAW}page")]
        yield from Writer(parse(package.packed(), "odp"), _no_marks, SPEAKER_NOTES).slides(shown)
    else:
        yield from Writer(parse(package.packed(), "odt"), _no_marks).whole()


class _Styles:
    def __init__(self, parts: list[Element]) -> None:
        self._styles = {
            attribute(style, "name"): style for part in parts for style in part.iterfind("*/{*}style")
        }
        faces = (face for part in parts for face in part.iterfind("*/{*}font-face"))
        self.fonts = {attribute(face, "name"): font_mark(attribute(face, "font-family")) for face in faces}
        self._pages = {attribute(page, "name"): page for page in parts[0].iterfind("*/{*}master-page")}
        self._known: dict[str, Style] = {}
        self.striking_on_condition = {
            name
            for name, style in self._styles.items()
            if any(_is_struck(self.of(rule, "apply-style-name")) for rule in style.iterchildren("{*}map"))
        }

    def of(self, element: Element, key: str = "style-name") -> Style:
        own = name = attribute(element, key)
        if own not in self._known:
            chain: dict[str, Element] = {}
            while name in self._styles and name not in chain:
                chain[name] = self._styles[name]
                name = attribute(chain[name], "parent-style-name")
            groups = (group for style in reversed(chain.values()) for group in style)
            self._known[own] = {key: value for group in groups for key, value in _settings(group).items()}
        return self._known[own]

    def margins(self, table: Element) -> Iterator[str]:
        """The text of a sheet's header and footer for printing, without their fields."""
        name = attribute(self._styles.get(attribute(table, "style-name")), "master-page-name", "Default")
        for margin in self._pages.get(name, ()):
            for each in margin.iter("{*}*") if attribute(margin, "display") != "false" else ():
                yield each.tail or ""
                yield "" if local_name(each) in _PRINT_FIELDS else each.text or ""

    def is_white(self, paragraph: Element) -> bool:
        """Whether some of its text is, with no colour behind it."""
        for element in [paragraph, *paragraph.iterchildren(f"{_TEXT}span")]:
            style = self.of(paragraph) | self.of(element)
            has_ground = style.get("background-color", "transparent") != "transparent"
            if (
                (element.text or "").strip()
                and style.get("color", "").lower() == "#ffffff"
                and not has_ground
            ):
                return True
        return False


def _settings(group: Element) -> Style:
    """A stroke through text may be given by its type alone."""
    settings = {str(key).rpartition("}")[2]: str(value) for key, value in group.items()}
    if "text-line-through-type" in settings:
        settings.setdefault("text-line-through-style", settings["text-line-through-type"])
    return settings


def _is_struck(style: Style) -> bool:
    return style.get("text-line-through-style", "none") != "none"


def _tick_bullets(parts: list[Element], body: Element, styles: _Styles) -> None:
    bullets = {}
    for style in (style for part in parts for style in part.iterfind(f"*/{_TEXT}list-style")):
        for level in style.findall("{*}list-level-style-bullet")[:1]:
            looks = level.find("{*}text-properties")
            font = styles.fonts.get(attribute(looks, "font-name")) or font_mark(
                attribute(looks, "font-family")
            )
            bullets[attribute(style, "name")] = attribute(level, "bullet-char"), font
    ticks = bullet_ticks(bullets)
    for items in body.iter(f"{_TEXT}list"):
        if ticked := ticks.get(attribute(items, "style-name")):
            for paragraph in items.iterfind("{*}list-item/{*}p[1]"):
                paragraph.text = f"{ticked} {paragraph.text or ''}"


def _sign_numbers(body: Element) -> None:
    """A cell may show that it is negative by its colour alone."""
    for cell in body.iter("{*}table-cell"):
        shown = cell.find("{*}p") if attribute(cell, "value").startswith("-") else None
        if shown is not None and _UNSIGNED.fullmatch("".join(map(str, shown.itertext()))):
            shown.text = f"-{shown.text or ''}"


def _no_marks(_style: object) -> tuple[()]:
    """`_mark` has set them all: anydoc overlooks the style of a cell."""
    return ()


def _mark(element: Element, styles: _Styles, inherited: Style) -> None:
    style = inherited | styles.of(element)
    rise = style.get("text-position", "0").split()[0]
    marks = [
        Mark.HIDDEN if style.get("display") == "none" else None,
        styles.fonts.get(style.get("font-name", "")) or font_mark(style.get("font-family", "")),
        Mark.LOWERED if rise.startswith(("sub", "-")) else None if rise in ("0", "0%") else Mark.RAISED,
        Mark.STRUCK if _is_struck(style) else None,
    ]
    holds_text = any(marks) and local_name(element) in ("p", "h", "span", "a")
    if holds_text:
        element.text = marked(element.text or "", *marks)
    for child in element:
        _mark(child, styles, style)
        if holds_text:
            child.tail = marked(child.tail or "", *marks)


def _replace_specials(body: Element) -> Iterator[Note]:
    controls = {attribute(control, "id"): control for control in body.iterfind(".//{*}forms/{*}form//*")}
    for element in list(body.iter("{*}*")):
        name = local_name(element)
        if name == "annotation":
            replace(element)
            yield COMMENTS
        elif name == "frame" and attribute(element, "class") == "page-number":
            replace(element)
        elif name == "changed-region":
            yield CHANGES
        elif name == "object-ole" or (name == "object" and local_name(body) != "spreadsheet"):
            yield OBJECTS
        elif (name == "section" and attribute(element, "display") == "none") or (
            name == "hidden-text" and attribute(element, "is-hidden") == "true"
        ):
            replace(element)
            yield HIDDEN_TEXT
        elif name == "control" and (control := controls.get(attribute(element, "control"))) is not None:
            replace(element, _span(element, f"{_control_value(control)} "))
        elif name == "fieldmark" and attribute(element, "type").endswith("FORMCHECKBOX"):
            values = {attribute(setting, "name"): attribute(setting, "value") for setting in element}
            replace(element, _span(element, tick(values.get("Checkbox_Checked") == "true")))


def _control_value(control: Element) -> str:
    if local_name(control) in ("checkbox", "radio"):
        ticked = (
            attribute(control, "current-state") == "checked"
            or attribute(control, "current-selected") == "true"
        )
        return f"{tick(ticked)} {attribute(control, 'label')}".strip()
    chosen = [
        attribute(option, "label") for option in control if attribute(option, "current-selected") == "true"
    ]
    return ", ".join(chosen) or attribute(control, "current-value") or attribute(control, "label")


def _span(beside: Element, text: str) -> Element:
    span = beside.makeelement(f"{_TEXT}span")
    span.text = text
    return span


def _sheet(table: Element, styles: _Styles) -> Sheet:
    notes = [DRAWINGS] if next(table.iter(f"{_DRAW}frame", f"{_DRAW}custom-shape"), None) is not None else []
    notes += margin_notes(styles.margins(table))
    used = (
        attribute(each, key)
        for each in table.iter("{*}*")
        for key in ("style-name", "default-cell-style-name")
    )
    if styles.striking_on_condition and not styles.striking_on_condition.isdisjoint(used):
        notes.append(CONDITIONAL_STRIKE)
    hidden_columns, end = [], 0
    for column in table.iter("{*}table-column"):
        start, end = end, end + int(attribute(column, "number-columns-repeated", "1"))
        hidden_columns += [range(start, end)] if _is_hidden(column) else []
    for row in list(table.iter("{*}table-row")):
        end = 0
        for cell in row.iterchildren(*_CELLS) if hidden_columns or _is_hidden(row) else ():
            count = attribute(cell, "number-columns-repeated", "1")
            start, end = end, end + int(count)
            if len(cell) and (
                _is_hidden(row) or any(start in run and end - 1 in run for run in hidden_columns)
            ):
                cell.clear()
                cell.set(str(cell.tag).rpartition("}")[0] + "}number-columns-repeated", count)
                notes.append(HIDDEN_CELLS)
    return Sheet(attribute(table, "name"), styles.of(table).get("display") != "false", notes)


def _is_hidden(line: Element) -> bool:
    return attribute(line, "visibility", "visible") != "visible"


def _begin_slide(page: Element, styles: _Styles) -> bool:
    """Whether it is shown. anydoc puts the titles first."""
    frame, box, paragraph = (
        sibling_kind(page, "frame"),
        sibling_kind(page, "text-box"),
        page.makeelement(f"{_TEXT}p"),
    )
    frame.set(f"{_PRESENTATION}class", "title")
    paragraph.text = SLIDE
    box.append(paragraph)
    frame.append(box)
    page.insert(0, frame)
    return styles.of(page).get("visibility") != "hidden"
