"""Rich Text Format."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from haloq.api.documents.content import Note, Piece, Reading, unreadable
from haloq.api.documents.notation import (
    CHANGES,
    COMMENTS,
    OBJECTS,
    PICTURES,
    UNKNOWN,
    Mark,
    font_mark,
    marked,
    shifted,
    tick,
)
from haloq.api.documents.office.blocks import Writer, parse

# Text with its escapes, a control word with its number, or anything else.
_TOKEN = re.compile(
    r"((?:[^\\{}]++|\\'[0-9a-fA-F]{2}|\\[\\{}_~]|\\uc?-?\d+ ?)++)|\\([a-zA-Z]+)(-?\d{1,10})? ?|\\?.",
    re.DOTALL,
)
_FONT = re.compile(r"\\f(\d+)(?:\\[a-z]+-?\d*|\{[^{}]*\}| ){0,20}+(Symbol|Wingdings(?: 2)?)[;{]")
_SYMBOL_FIELD = re.compile(r'SYMBOL (\d{1,5}) \\\\f "([^"]{1,40})"')
_MARGINS = re.compile(r"(header|footer)[lrf]?")
_NOTES = {"annotation": COMMENTS, "object": OBJECTS, "pict": PICTURES, "deleted": CHANGES, "revised": CHANGES}
_NOT_TEXT = frozenset(
    {
        "fonttbl",
        "stylesheet",
        "info",
        "pict",
        "fldinst",
        "listtable",
        "listtext",
        "pntext",
        "bkmkstart",
        "bkmkend",
    }
)


@dataclass(frozen=True)
class _Group:
    position: Mark | None = None
    rise: int = 0  # in half points
    font: Mark | None = None
    hidden: bool = False
    deleted: bool = False
    is_text: bool = True


def read_rtf(data: bytes, reading: Reading) -> Iterator[Piece]:
    source = data[data.index(b"{") :].decode("latin-1")
    written, notes = _rewrite(source)
    yield from notes
    yield from Writer(parse(written.encode("latin-1"), "rtf")).whole()


def _rewrite(source: str) -> tuple[str, list[Note]]:
    fonts = {int(number): font_mark(name) for number, name in _FONT.findall(source[:100_000])}
    written: list[str] = []
    notes: dict[Note, None] = {}
    groups, offset = [_Group()], 0
    field = 0  # where the latest one begins in `written`
    box: dict[str, int] = {}  # its settings
    while token := _TOKEN.match(source, offset):
        text, word, offset = token[0], token[2], token.end()
        number = int(token[3] or (6 if word in ("up", "dn") else 1))
        group = groups[-1]
        if text == "{":
            groups.append(group)
        elif text == "}":
            groups.pop()
            if len(groups) == 1:
                return "".join(written) + "}", list(notes)
        elif token[1] and group.is_text:
            text = _shown(text, group)
        elif token[1] and (symbol := _SYMBOL_FIELD.search(text)):
            written[field] = _escaped(marked(chr(int(symbol[1])), font_mark(symbol[2]))) + "\\field "
        elif token[1] and "FORMCHECKBOX" in text and not box:  # its state may follow
            written[field] = _escaped(UNKNOWN) + "\\field "
        elif word == "bin":
            text, offset = "", offset + max(0, number)
        elif word == "field":
            field, box = len(written), {}
        elif word in ("fftype", "ffres", "ffdefres"):
            box[word] = number
            if box.get("fftype") == 1:  # a result of 25 means the default
                ticked = box.get("ffres") == 1 or (box.get("ffres", 25) == 25 and box.get("ffdefres") == 1)
                written[field] = _escaped(tick(ticked)) + "\\field "
            elif box.get("fftype") == 2:
                notes[Note("the choices in drop-down lists are left out")] = None
        elif word and _MARGINS.fullmatch(word):
            text = ""  # which makes it a part of the body
        elif word:
            groups[-1] = _after(group, word, number, fonts)
            notes |= {_NOTES[word]: None} if word in _NOTES and number else {}
        written.append(text)
    raise unreadable("the file is damaged: it is cut short")


def _after(group: _Group, word: str, number: int, fonts: dict[int, Mark | None]) -> _Group:
    match word:
        case "plain":
            return _Group(is_text=group.is_text)
        case "super":
            return replace(group, position=Mark.RAISED if number else None)
        case "up" | "dn":
            return replace(group, rise=number if word == "up" else -number)
        case "sub" | "nosupersub":
            return replace(group, position=Mark.LOWERED if word == "sub" and number else None)
        case "v":
            return replace(group, hidden=bool(number))
        case "deleted":
            return replace(group, deleted=bool(number))
        case "f":
            return replace(group, font=fonts.get(number))
    return replace(group, is_text=False) if word in _NOT_TEXT else group


def _shown(text: str, group: _Group) -> str:
    if group.deleted:
        return "{}"
    marks = [Mark.HIDDEN if group.hidden else None, group.font, group.position or shifted(group.rise, text)]
    if not any(marks) or not text.strip("\r\n"):
        return text
    opening, _, closing = marked(" ", *marks).partition(" ")
    return _escaped(opening) + text + _escaped(closing)


def _escaped(text: str) -> str:
    return "{\\uc0" + "".join(f"\\u{ord(char) - (ord(char) >> 15 << 16)}" for char in text) + "}"
