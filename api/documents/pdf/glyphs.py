"""The characters of a page, in the order in which they are drawn, turned so that most are upright.

Work for each character is what a page costs, so the letters of a plain word make one glyph.
"""

import ctypes
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby, pairwise, repeat
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

from haloq.api.documents.notation import UNKNOWN, Mark, font_mark
from haloq.api.documents.pdf.drawings import shade_of
from haloq.api.documents.pdf.geometry import Box

_MOST_TILT = 0.12  # of a quarter turn
_HYPHEN_MARKS = (2, 0xFFFE)  # PDFium's, at the end of a line
_DINGBATS = dict(zip("345678lnopqr", "✓✓✗✗✗✗●■☐☐☐☐", strict=True))
# Blanks to be filled in, and the scripts from Hebrew to Arabic, have rules for each character.
_WORD_OR_CHARACTER = re.compile(
    r"(?:[!-\-/-^`-~\xa1-\xac\xae-\u058f\u0900-\u2065\u3001-\ud7a3]|(?<!\.)\.(?!\.))++|[^\t \xa0]"
)
_SPACES = re.compile("[\t \xa0]")


class Pen(NamedTuple):
    quarters: float  # the direction of writing, anticlockwise
    size: float
    font: Mark | None
    is_dingbats: bool
    invisible: bool
    shade: int  # see `shade_of`


@dataclass(slots=True)
class Glyph:
    text: str
    box: Box
    baseline: float
    size: float
    pen: Pen
    spaced: bool  # from the one before
    owners: tuple[int, ...]  # the addresses of the text objects that draw it
    edges: list[float] | None = None  # where each letter of a word begins

    def letters(self) -> list["Glyph"]:
        if not self.edges:
            return [self]
        boxes = map(
            Box, self.edges, repeat(self.box.bottom), [*self.edges[1:], self.box.right], repeat(self.box.top)
        )
        return [
            replace(self, text=letter, box=box, spaced=self.spaced and not at, edges=None)
            for at, (letter, box) in enumerate(zip(self.text, boxes, strict=True))
        ]


@dataclass(frozen=True)
class Glyphs:
    upright: list[Glyph]
    slanted: list[Glyph]  # such as a watermark, or a stamp in the margin
    quarters: int  # by which the page was turned


def read_glyphs(page: pypdfium2.PdfPage) -> Glyphs:
    glyphs, shown = list(_glyphs(page)), page.get_rotation()
    directions: Counter[int] = Counter()
    for glyph in glyphs:
        directions[round(glyph.pen.quarters) % 4] += len(glyph.text)
    quarters = max(directions, key=directions.__getitem__, default=shown // 90)
    if quarters * 90 != shown:  # PDFium orders the characters as they are shown
        page.set_rotation(quarters * 90)
        glyphs = list(_glyphs(page, quarters))
        page.set_rotation(shown)
    elif quarters:
        glyphs = list(_glyphs(page, quarters))
    found = Glyphs([], [], quarters)
    glyphs = list(_with_ligatures_in_order(glyphs))
    if any(is_right_to_left(glyph.text) for glyph in glyphs):
        glyphs = [glyph for word in _words(glyphs) for glyph in _in_order(word)]
    for glyph in glyphs:
        tilt = abs((glyph.pen.quarters - quarters + 2) % 4 - 2)
        (found.upright if tilt < _MOST_TILT else found.slanted).append(glyph)
    return found


def is_right_to_left(text: str) -> bool:
    return text >= "\u0590" and (
        "\u0590" <= text[:1] <= "\u08ff"
        or "\ufb1d" <= text[:1] <= "\ufdcf"
        or "\ufe70" <= text[:1] <= "\ufefc"
    )


def _glyphs(page: pypdfium2.PdfPage, quarters: int = 0) -> Iterator[Glyph]:
    with closing(page.get_textpage()) as text_page:
        yield from _Characters(text_page, quarters).glyphs()


def _by_address(function: Any, result: Any, *arguments: Any) -> Any:
    """It takes pointers as numbers, which ctypes passes several times as fast."""
    return ctypes.CFUNCTYPE(result, *arguments)(ctypes.cast(function, ctypes.c_void_p).value or 0)


_CHARACTER = (ctypes.c_void_p, ctypes.c_int)
_code_at = _by_address(raw.FPDFText_GetUnicode, ctypes.c_uint, *_CHARACTER)
_box_at = _by_address(raw.FPDFText_GetLooseCharBox, ctypes.c_int, *_CHARACTER, ctypes.c_void_p)
_owner_at = _by_address(raw.FPDFText_GetTextObject, ctypes.c_void_p, *_CHARACTER)
_is_unmapped_at = _by_address(raw.FPDFText_HasUnicodeMapError, ctypes.c_int, *_CHARACTER)
_origin_at = _by_address(raw.FPDFText_GetCharOrigin, ctypes.c_int, *_CHARACTER, *[ctypes.c_void_p] * 2)


class _Characters:
    def __init__(self, text_page: pypdfium2.PdfTextPage, quarters: int) -> None:
        self._handle, self._quarters = text_page.raw, quarters
        self._address = ctypes.addressof(text_page.raw.contents)
        count = text_page.count_chars()
        codes = map(_code_at, repeat(self._address), range(count))
        self._text = "".join([chr(code) if code <= 0x10FFFF else "\0" for code in codes])
        boxes = (ctypes.c_float * (4 * count))()
        first = ctypes.addressof(boxes)
        list(map(_box_at, repeat(self._address), range(count), range(first, first + 16 * count, 16)))
        self._lefts, self._tops, self._rights, self._bottoms = (boxes[at::4] for at in range(4))
        self._origin = (ctypes.c_double * 2)()
        self._pens: dict[int, Pen] = {}

    def glyphs(self) -> Iterator[Glyph]:
        end = 0
        for match in _WORD_OR_CHARACTER.finditer(self._text):
            start, stop = match.span()
            spaced = start > end and _SPACES.search(self._text, end, start) is not None
            if stop - start > 1 and (word := self._word(start, stop, spaced)):
                yield word
                end = stop
                continue
            for index in range(start, stop):
                if glyph := self._letter(index, spaced):
                    yield glyph
                    end, spaced = index + 1, False

    def _word(self, start: int, stop: int, spaced: bool) -> Glyph | None:
        """None unless its letters follow one another closely on one line, and are of one pen."""
        text, lefts, rights = self._text[start:stop], self._lefts[start:stop], self._rights[start:stop]
        bottom, top = min(bottoms := self._bottoms[start:stop]), max(tops := self._tops[start:stop])
        gaps, slack = list(map(float.__sub__, lefts[1:], rights)), (top - bottom) / 20
        if self._quarters or max(bottoms) - bottom > slack or top - min(tops) > slack:
            return None
        if not -6 * slack < min(gaps) <= max(gaps) < 2 * slack:
            return None
        owners: tuple[int, ...] = (_owner_at(self._address, start), _owner_at(self._address, stop - 1))
        if owners[0] != owners[1]:
            owners = tuple(map(_owner_at, repeat(self._address), range(start, stop)))
        if not all(owners):
            return None
        pen = self._pen(start, owners[0])
        if pen.font or pen.is_dingbats or pen.quarters or self._pen(stop - 1, owners[-1]) != pen:
            return None
        if not text.isascii() and any(map(_is_unmapped_at, repeat(self._address), range(start, stop))):
            return None
        box = Box(lefts[0], bottom, rights[-1], top)
        return Glyph(text, box, self._baseline(start), _size(pen, top - bottom), pen, spaced, owners, lefts)

    def _letter(self, index: int, spaced: bool) -> Glyph | None:
        code, owner = ord(self._text[index]), _owner_at(self._address, index)
        if not owner or (code in (10, 13) and not _is_unmapped_at(self._address, index)):
            return None
        pen = self._pen(index, owner)
        box = Box.between(self._lefts[index], self._bottoms[index], self._rights[index], self._tops[index])
        box = box.turned(self._quarters)
        unmapped = code > 0x7E and not pen.font and _is_unmapped_at(self._address, index)
        text = UNKNOWN if unmapped else _character(code, pen)
        return Glyph(text, box, self._baseline(index), _size(pen, box.height), pen, spaced, (owner,))

    def _baseline(self, index: int) -> float:
        _origin_at(self._address, index, first := ctypes.addressof(self._origin), first + 8)
        x, y = self._origin[:]
        return float((y, -x, -y, x)[self._quarters])

    def _pen(self, index: int, owner: int) -> Pen:
        return self._pens.get(owner) or self._pens.setdefault(owner, _pen(self._handle, index))


def _pen(handle: Any, index: int) -> Pen:
    matrix, name = raw.FS_MATRIX(), ctypes.create_string_buffer(128)
    raw.FPDFText_GetMatrix(handle, index, matrix)
    raw.FPDFText_GetFontInfo(handle, index, name, len(name), None)
    size, owner = raw.FPDFText_GetFontSize(handle, index), raw.FPDFText_GetTextObject(handle, index)
    return Pen(
        math.atan2(matrix.b * size, matrix.a * size) / (math.pi / 2),
        abs(size) * math.hypot(matrix.c, matrix.d),
        _font_mark(name.value),
        b"Dingbats" in name.value,
        raw.FPDFTextObj_GetTextRenderMode(owner) == raw.FPDF_TEXTRENDERMODE_INVISIBLE,
        shade_of(owner),
    )


@lru_cache(maxsize=256)
def _font_mark(name: bytes) -> Mark | None:
    return font_mark(name.decode("latin-1"))


def _size(pen: Pen, height: float) -> float:
    """A font that is drawn by its own program can state any size."""
    return pen.size if height / 4 < pen.size < height * 4 or not height else height


def _character(code: int, pen: Pen) -> str:
    if code in _HYPHEN_MARKS or code == 0xAD:
        return "-"
    if code < 32:
        return UNKNOWN
    return _DINGBATS.get(chr(code), chr(code)) if pen.is_dingbats else chr(code)


def _with_ligatures_in_order(glyphs: list[Glyph]) -> Iterator[Glyph]:
    """PDFium reverses right-to-left text letter by letter, and so also within a glyph such as lam-alef."""
    for _, group in groupby(glyphs, lambda glyph: glyph.box):
        first, *rest = group
        if rest:
            letters = [first.text, *(glyph.text for glyph in rest)]
            first.text = "".join(reversed(letters) if is_right_to_left(first.text) else letters)
            first.edges = None
        yield first


def _runs_leftwards(glyph: Glyph) -> bool:
    return is_right_to_left(glyph.text) and not glyph.text.isdigit()


def _words(glyphs: list[Glyph]) -> list[list[Glyph]]:
    """Each is of one direction."""
    words = [glyphs[:1]]
    for before, glyph in pairwise(glyphs):
        is_near = abs(glyph.baseline - before.baseline) < glyph.size / 2 and not glyph.spaced
        if is_near and _runs_leftwards(glyph) == _runs_leftwards(before):
            words[-1].append(glyph)
        else:
            words.append([glyph])
    return words


def _in_order(word: list[Glyph]) -> list[Glyph]:
    """In a right-to-left line PDFium leaves some words backwards, and turns INV-77 into -77INV."""
    spaced, leftwards = word[0].spaced, _runs_leftwards(word[0])
    ordered = sorted(word, key=lambda glyph: glyph.box.left + glyph.box.right, reverse=leftwards)
    if any(one.box.gap(other.box) > one.size / 2 for one, other in pairwise(ordered)):
        return word
    if leftwards:
        places = [glyph.box.left for glyph in word if glyph.text[0].isalpha()]
        is_wrong = any(one < other for one, other in pairwise(places))
    else:  # a stop or a bracket at either end may rightly stand on the other side
        is_wrong = ordered[0].text[0].isalpha() and ordered[-1].text[-1].isalnum()
    if not is_wrong:
        return word
    for at, glyph in enumerate(ordered):
        glyph.spaced = spaced and not at
    return ordered
