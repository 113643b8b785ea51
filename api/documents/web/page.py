"""A web page as it is shown, with its headings, lists, tables and filled-in forms."""

import re
import sys
from collections.abc import Iterator
from itertools import count

from selectolax.lexbor import LexborHTMLParser, LexborNode

from haloq.api.documents.content import Note, Piece, too_large
from haloq.api.documents.notation import (
    HIDDEN_TEXT,
    OBJECTS,
    PICTURES,
    WHITE_TEXT,
    Mark,
    font_mark,
    list_number,
    marked,
    spell,
    table,
    tick,
)
from haloq.api.documents.web.styles import Style, added_text, fills_a_box, hides, stands_apart, styles_of

MAX_NESTING = 500
MAX_TABLE_CELLS = 4_000_000
# Until the end these stand for breaks, which run together, and for white space, which must not.
_LINE, _PARAGRAPH, _SPACE, _NEWLINE = "\ufde0\ufde1\ufde2\ufde3"
_EDGE = "\ufde4"  # of a box in a line: a space, unless what follows belongs to the word before
_JOINED = re.compile(f"{_EDGE}++(?=[.,:;!?)%{Mark.RAISED.value[0]}{Mark.LOWERED.value[0]}])|({_EDGE}++)")
_BREAKS = {
    tag: between
    for between, tags in (
        (_LINE, "caption center dd details div dt fieldset figcaption legend li summary"),
        (_PARAGRAPH, "address article aside blockquote dl figure footer form header hr main nav p pre"),
        (_PARAGRAPH, "section table ol ul h1 h2 h3 h4 h5 h6"),
    )
    for tag in tags.split()
}
_UNSEEN = frozenset(
    {"script", "style", "template", "datalist", "title", "annotation", "annotation-xml", "rp", "-comment"}
)
_MEDIA = dict.fromkeys(("img", "svg", "canvas"), PICTURES) | dict.fromkeys(
    ("iframe", "object", "embed", "video", "audio"), OBJECTS
)
_MATHS = {
    "mfrac": "({})/({})",
    "msup": "{}^({})",
    "msub": "{}_({})",
    "msubsup": "{}_({})^({})",
    "mroot": "({})^(1/{})",
}
_LIST_STYLES = {
    "lower-alpha": "a",
    "lower-latin": "a",
    "upper-alpha": "A",
    "upper-latin": "A",
    "lower-roman": "i",
    "upper-roman": "I",
}
_WHITE = re.compile(r"white\b|#fff(fff)?\b|rgb\((255\W+){3}")
_LIFTED = re.compile(r"(text-)?top|[0.]*[1-9]")
_SELF_CLOSED = re.compile(
    r"<(title|script|style|textarea|iframe|span|a|div|sup|sub|del)(\s[^<>]*)?/>"
)  # XHTML


def read_html(markup: str, stylesheet: str = "") -> Iterator[Piece]:
    page = LexborHTMLParser(_SELF_CLOSED.sub(r"<\1\2></\1>", markup))
    if page.body is None:
        yield Note("frames are left out")
        return
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 10 * MAX_NESTING))
    writer, title = _Writer(styles_of(page, stylesheet)), page.css_first("title:not(svg *)")
    text = writer.inside(page.body, 0)
    yield from writer.notes
    yield from spell(
        _finished(f"{_words(title.text()) if title else ''}{_PARAGRAPH}{text}").replace(_SPACE, " ")
    )


class _Writer:
    def __init__(self, styles: dict[int, Style]) -> None:
        self._styles = styles
        self._preformatted = 0
        self.notes: dict[Note, None] = {}

    def inside(self, node: LexborNode, depth: int) -> str:
        if depth > MAX_NESTING:
            raise too_large(f"the page nests its elements more than {MAX_NESTING} deep")
        text = "".join([self._node(child, depth + 1) for child in node.iter(include_text=True)])
        if not (style := self._styles.get(node.mem_id)):
            return text
        if "counter" in style.get("before content", "") and node.tag != "li":
            self.notes[Note("numbers that the page's styles count, as for headings, are left out")] = None
        return _words(added_text(style, "before")) + text + _words(added_text(style, "after"))

    def _node(self, node: LexborNode, depth: int) -> str:
        if node.is_text_node:
            return _kept(node.text()) if self._preformatted else _words(node.text())
        tag, style = node.tag or "", self._styles.get(node.mem_id, {})
        if tag in _UNSEEN or self._is_hidden(node):
            return ""
        text = self._element(node, tag, depth)
        if _WHITE.match(style.get("color", "")) and text.strip() and not self._has_ground(node):
            self.notes[WHITE_TEXT] = None
        if (state := node.attrs.get("aria-checked")) in ("true", "false") and tag != "input":
            text = f" {tick(state == 'true')} {text}"
        elif style and fills_a_box(style, node) and not _shows_a_field(node):
            self.notes[Note("boxes that only the page's styles fill are left out, and may be ticks")] = None
        elif any("url(" in style.get(f"{side}background", "") for side in ("", "before ", "after ") if style):
            self.notes[PICTURES] = None
        for mark in _marks(node, style) if style else ():
            text = re.sub(f"[^{_LINE}{_PARAGRAPH}{_NEWLINE}]+", marked(r"\g<0>", mark), text)
        own = _LINE if style.get("display", "").startswith(("block", "flex", "grid")) else ""
        parent = self._styles.get(node.parent.mem_id, {}) if node.parent else {}
        around = _BREAKS.get(tag, own) or (_EDGE if tag == "button" or stands_apart(style, parent) else "")
        return around + text + around

    def _is_hidden(self, node: LexborNode) -> bool:
        hidden = node.mem_id in self._styles and hides(self._styles[node.mem_id], node)
        if hidden and node.text().strip():
            self.notes[HIDDEN_TEXT] = None
        # Pages hide a box to draw a prettier one in its place.
        return hidden and not (node.tag == "input" and node.attrs.get("type") in ("checkbox", "radio"))

    def _has_ground(self, node: LexborNode | None) -> bool:
        while node is not None and node.is_element_node:
            ground = self._styles.get(node.mem_id, {}).get("background") or node.attrs.get("bgcolor")
            if ground and not _WHITE.match(ground.lower()):
                return True
            node = node.parent
        return False

    def _element(self, node: LexborNode, tag: str, depth: int) -> str:
        match tag:
            case "br":
                return _NEWLINE
            case "input" | "select" | "textarea":
                return f" {_kept(_value(node))} "
            case "ol" | "ul":
                return self._list(node, depth)
            case "table":
                return self._table(node, depth)
            case "h1" | "h2" | "h3" | "h4" | "h5" | "h6":
                return f"{'#' * int(tag[1])} {text}" if (text := _one_line(self.inside(node, depth))) else ""
            case "rt":
                return f"({self.inside(node, depth)})"
            case "msqrt":
                return f"√({self.inside(node, depth)})"
        if tag in _MEDIA:
            if node.attrs.get("width") not in ("0", "1"):  # a mail's tracking pixel shows nothing
                self.notes[_MEDIA[tag]] = None
            return f" [image: {_words(text)}] " if (text := node.attrs.get("alt") or "") else " "
        if tag in _MATHS:
            return _MATHS[tag].format(*(self._node(child, depth + 1) for child in node.iter()), "", "", "")
        self._preformatted += tag == "pre"
        text = self.inside(node, depth)
        self._preformatted -= tag == "pre"
        return text

    def _list(self, node: LexborNode, depth: int) -> str:
        named = self._styles.get(node.mem_id, {}).get("list-style", "").partition(" ")[0]
        letter, step = (
            _LIST_STYLES.get(named) or node.attrs.get("type") or "1",
            -1 if "reversed" in node.attrs else 1,
        )
        number = _integer(node, "start", 1 if step > 0 else sum(child.tag == "li" for child in node.iter()))
        texts = []
        for child in node.iter(include_text=True):
            text = self._node(child, depth + 1)
            if child.tag == "li" and text:
                number = _integer(child, "value", number)
                label = f"{list_number(number, letter)}." if node.tag == "ol" else "-"
                lines = [line for line in _finished(text).split("\n") if line]
                text = f"{_LINE}{label} {(_NEWLINE + 2 * _SPACE).join(lines)}{_LINE}" if lines else ""
                number += step
            texts.append(text)
        return "".join(texts)

    def _table(self, node: LexborNode, depth: int) -> str:
        groups = sorted(node.iter(), key=lambda group: {"thead": 0, "tfoot": 2}.get(group.tag or "", 1))
        caption = "".join(self._node(group, depth + 1) for group in groups if group.tag == "caption")
        rows: list[list[str]] = []
        for group in groups:
            if group.tag != "caption" and not self._is_hidden(group):
                rows += self._rows(group, depth + 3)
        width = max(map(len, rows), default=0)
        if width * len(rows) > MAX_TABLE_CELLS:
            raise too_large(f"a table has more than {MAX_TABLE_CELLS:,} cells")
        # Mails are laid out with tables, around the one that holds the figures.
        has_heads = any(cell.tag == "th" for group in groups for row in group.iter() for cell in row.iter())
        if width < 2 or (
            not has_heads and any(f"{_NEWLINE}|{_SPACE}" in cell for row in rows for cell in row)
        ):
            return caption + _LINE.join(cell for row in rows for cell in row)
        return caption + _kept(table([[_one_line(cell) for cell in row] for row in rows]))

    def _rows(self, group: LexborNode, depth: int) -> Iterator[list[str]]:
        covered: dict[int, int] = {}  # the last row that a cell from above reaches, by column
        for at, row in enumerate(row for row in group.iter() if row.tag == "tr"):
            if self._is_hidden(row):
                continue
            cells: list[str] = []
            for cell in (cell for cell in row.iter() if cell.tag in ("td", "th")):
                start = next(column for column in count(len(cells)) if covered.get(column, -1) < at)
                width = min(max(1, _integer(cell, "colspan", 1)), 1000)
                covered |= dict.fromkeys(
                    range(start, start + width), at + (_integer(cell, "rowspan", 1) or 2**16) - 1
                )
                text = self._node(cell, depth)
                for mark in _marks(row, self._styles.get(row.mem_id, {})):
                    text = marked(text.strip(f" {_EDGE}"), mark)
                cells += [""] * (start - len(cells)) + [text] + [""] * (width - 1)
            yield cells


def _marks(node: LexborNode, style: Style) -> Iterator[Mark]:
    position = style.get("vertical-align", "")
    if font := font_mark(style.get("font-family", "")):
        yield font
    # Shops set the cents of a price at the top of the line.
    shift = style.get("bottom") or style.get("top", "").partition("-")[2]
    is_up = _LIFTED.match(position) or (
        style.get("position", "").startswith("relative") and _LIFTED.match(shift)
    )
    lifted = node.tag in ("span", "small") and is_up and node.text(deep=False).lstrip("-\u2212").isdigit()
    if position.startswith("super") or node.tag == "sup" or lifted:
        yield Mark.RAISED
    elif position.startswith("sub") or node.tag == "sub":
        yield Mark.LOWERED
    if "line-through" in style.get("text-decoration", ""):
        yield Mark.STRUCK


def _shows_a_field(box: LexborNode) -> bool:
    """A real field, or the state of the parent, already says whether such a box is ticked."""
    before = box.prev.prev if box.prev and box.prev.is_text_node else box.prev
    is_field = box.tag == "input" or (before is not None and before.tag == "input")
    return is_field or (box.parent is not None and "aria-checked" in box.parent.attrs)


def _value(field: LexborNode) -> str:
    kind = (field.attrs.get("type") or "").lower()
    if field.tag == "select":
        chosen = field.css("option[selected]") or field.css("option")[: "multiple" not in field.attrs]
        return ", ".join(option.text().strip() for option in chosen)
    if kind in ("checkbox", "radio"):
        return tick("checked" in field.attrs)
    return "" if kind in ("hidden", "password") else field.attrs.get("value") or field.text()


def _integer(node: LexborNode, name: str, default: int) -> int:
    text = node.attrs.get(name) or ""
    return int(text) if re.fullmatch(r"-?[0-9]{1,9}", text.strip()) else default


def _words(text: str) -> str:
    return re.sub(r"\s+", " ", text)


def _kept(text: str) -> str:
    return text.replace(" ", _SPACE).replace("\r\n", "\n").replace("\n", _NEWLINE)


def _one_line(text: str) -> str:
    return " ".join(_finished(text).replace(_SPACE, " ").split())


def _finished(text: str) -> str:
    """With its breaks as line feeds."""

    def as_white_space(run: re.Match[str]) -> str:
        lines = max(2 * (_PARAGRAPH in run[0]), _LINE in run[0], min(2, run[0].count(_NEWLINE)))
        return "\n" * lines or " "

    text = _JOINED.sub(lambda edge: " " if edge[1] else "", text)
    return re.sub(f"[ {_LINE}{_PARAGRAPH}{_NEWLINE}]+", as_white_space, text).strip()
