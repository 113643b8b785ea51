"""How plain text shows what a page shows by its looks: raised and struck-out text, ticks, lists and tables.

A reader wraps such text in a `Mark`, which passes through a library as text, and `spell` writes it out.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from string import ascii_lowercase, ascii_uppercase
from typing import TypeVar

from haloq.api.documents.content import Note, Piece

PICTURES = Note("pictures are left out")
COMMENTS = Note("comments are left out")
HIDDEN_TEXT = Note("hidden text is left out")
WHITE_TEXT = Note("white text is read, though it may not show")
CHANGES = Note("tracked changes are read as accepted")
OBJECTS = Note("embedded objects are left out")
UNKNOWN = "\ufffd"
TICKED, UNTICKED = "[x]", "[ ]"

_Key = TypeVar("_Key")


class Mark(Enum):
    """Each is a pair of the code points that Unicode keeps for a program's own use."""

    HIDDEN = "\ufdd0\ufdd1"
    SYMBOL = "\ufdd2\ufdd3"
    WINGDINGS = "\ufdd4\ufdd5"
    WINGDINGS_2 = "\ufdd6\ufdd7"
    WEBDINGS = "\ufdde\ufddf"
    RAISED = "\ufdd8\ufdd9"
    LOWERED = "\ufdda\ufddb"
    STRUCK = "\ufddc\ufddd"


def _symbols(ticked: str, unticked: str, others: dict[str, str]) -> dict[str, str]:
    return dict.fromkeys(ticked, TICKED) | dict.fromkeys(unticked, UNTICKED) | others


_GREEK = "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ≤≥±×÷≠≈°•∞→←√∑®©™"  # noqa: RUF001
_AS_TYPED = (
    ascii_lowercase + ascii_uppercase + "\xa3\xb3\xb1\xb4\xb8\xb9\xbb\xb0\xb7\xa5\xae\xac\xd6\xe5\xd2\xd3\xd4"
)
# What these fonts draw in the place of a letter.
_FONTS = {
    Mark.SYMBOL: {char: char for char in "0123456789!#%&()+,-./:;<=>?[]_{|}"}
    | dict(zip(_AS_TYPED, _GREEK, strict=True)),
    Mark.WINGDINGS: _symbols(
        "x\xfd\xfe\xa4",
        "opqrm\xa8\xa1",
        dict(zip("\xfc\xfb\xa7\x9flnuv\xd8\xe0\xe8\xdfJL(*", "✓✗•••■••>→→←☺☹☎✉", strict=True)),
    ),
    Mark.WINGDINGS_2: _symbols("QRST", "*\xa3\x99", {"P": "✓", "O": "✗"}),
    Mark.WEBDINGS: _symbols("", "c", {"a": "✓", "r": "✗", "g": "■"}),
}
_FONT_NAMES = {font.name.lower().replace("_", ""): font for font in _FONTS}
# Word's bullets and boxes keep these codes when their font is lost.
_USUAL_PRIVATE = _symbols("\uf0fd\uf0fe", "\uf0a8", {"\uf0b7": "•", "\uf0a7": "•", "\uf0fc": "✓"})
_BOXES = dict.fromkeys([TICKED, *"☑☒✅\uf0fd\uf0fe"], TICKED) | dict.fromkeys(
    [UNTICKED, *"☐□❑\uf0a8"], UNTICKED
)
_MARKS = re.compile("[\ufdd0-\ufddf]")
_PRIVATE = re.compile("[\ue000-\uf8ff]")
_NEEDS_NO_MARK = re.compile(r"st|nd|rd|th|[^\w+\-\u2212]*")
_ROMAN_DIGITS = ("", "a", "aa", "aaa", "ab", "b", "ba", "baa", "baaa", "ac")  # of one, five and ten


def marked(text: str, *marks: Mark | None) -> str:
    for mark in marks:
        text = mark.value[0] + text + mark.value[1] if mark and text else text
    return text


def has_marks(text: str) -> bool:
    return not text.isascii() and _MARKS.search(text) is not None


def font_mark(font: str) -> Mark | None:
    return _FONT_NAMES.get(re.sub(r"""^\w{6}\+|[ '"]|-Regular|MT$|,.*""", "", font).lower())


def tick(ticked: bool) -> str:
    return TICKED if ticked else UNTICKED


def cell_marks(font: str, position: str, is_struck: bool) -> list[Mark | None]:
    """Of a font in a workbook."""
    raised = {"superscript": Mark.RAISED, "subscript": Mark.LOWERED}.get(position)
    return [font_mark(font), raised, Mark.STRUCK if is_struck else None]


def shifted(half_points: float, text: str) -> Mark | None:
    """Whole lines are often nudged a little, so a small shift counts only for a few characters."""
    if half_points >= 5 or (abs(half_points) >= 2 and len(text.strip()) <= 3):
        return Mark.RAISED if half_points > 0 else Mark.LOWERED
    return None


def bullet_ticks(bullets: Mapping[_Key, tuple[str, Mark | None]]) -> dict[_Key, str]:
    """Those that are boxes, by their character and font. Unless one is ticked, they are only ornaments."""
    shown = {
        key: _symbol(char, _FONTS[font]) if font and char else char for key, (char, font) in bullets.items()
    }
    ticks = {key: _BOXES[text] for key, text in shown.items() if text in _BOXES}
    return ticks if TICKED in ticks.values() else {}


def spell(text: str) -> Iterator[Piece]:
    """The text with its marks written out, and the notes that they call for."""
    if Mark.HIDDEN.value[0] in text:
        yield HIDDEN_TEXT
    for mark in Mark:
        opening, closing = mark.value[0], mark.value[1]
        innermost = re.compile(f"{opening}([^{mark.value}]*){closing}")
        text = text.replace(closing + opening, "")
        for _ in range(3):  # an exponent may have an exponent
            text = innermost.sub(lambda match, mark=mark: _spelled(mark, match), text)  # type: ignore[misc]
    text = _PRIVATE.sub(lambda char: _USUAL_PRIVATE.get(char[0], UNKNOWN), _MARKS.sub("", text))
    if UNKNOWN in text:
        yield Note(f"some characters could not be read, and are shown as {UNKNOWN}")
    yield text


def _spelled(mark: Mark, match: re.Match[str]) -> str:
    text, core = match[1], match[1].strip()
    if mark is Mark.HIDDEN:
        return ""
    if mark in _FONTS:
        return "".join(_symbol(char, _FONTS[mark]) for char in text)
    after = match.string[match.end() : match.end() + 1]
    runs_on = after.isalnum() and not text[-1:].isspace()
    if mark is Mark.STRUCK:
        return text.replace(core, f"~~{core}~~", 1) + " " * runs_on if core else text
    if _NEEDS_NO_MARK.fullmatch(core):
        return text
    sign = "^" if mark is Mark.RAISED else "_"
    return text.replace(core, sign + (core if core.isalnum() and not runs_on else f"({core})"), 1)


def _symbol(char: str, font: dict[str, str]) -> str:
    typed = chr(ord(char) - 0xF000) if "\uf000" <= char <= "\uf0ff" else char
    return typed if typed.isspace() or typed > "\xff" else font.get(typed, UNKNOWN)


def list_number(number: int, style: str) -> str:
    """`style` is the first number of such a list: `1`, `a`, `A`, `i` or `I`."""
    if style not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return str(number)
    if style in "aA":
        letters = ascii_lowercase[(number - 1) % 26] * ((number + 25) // 26)
    else:
        places = zip(f"{number:04}", ("m  ", "cdm", "xlc", "ivx"), strict=True)
        letters = "".join(
            _ROMAN_DIGITS[int(digit)].translate(str.maketrans("abc", own)) for digit, own in places
        )
    return letters.upper() if style.isupper() else letters


def table(rows: Sequence[Sequence[str]]) -> str:
    """Every row has every column, so an empty or merged cell moves no value."""
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows)
    width = max(map(len, rows), default=0)
    return "\n".join(f"| {' | '.join(row + [''] * (width - len(row)))} |" for row in cells if any(row))
