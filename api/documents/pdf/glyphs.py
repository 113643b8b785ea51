"""The characters of a page, in the order in which they are drawn, turned so that most are upright."""

import ctypes
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pypdfium2
from pypdfium2 import raw

from haloq.api.documents.notation import UNKNOWN, Mark, font_mark
from haloq.api.documents.pdf.geometry import Box

_MOST_TILT = 0.12  # of a quarter turn
_HYPHEN_MARKS = (2, 0xFFFE)  # PDFium's, at the end of a line
_DINGBATS = dict(zip("345678lnopqr", "✓✓✗✗✗✗●■☐☐☐☐", strict=True))


@dataclass(frozen=True)
class Pen:
    quarters: float  # the direction of writing, anticlockwise
    size: float
    font: Mark | None
    is_dingbats: bool
    invisible: bool


@dataclass(slots=True)
class Glyph:
    text: str
    box: Box
    baseline: float
    size: float
    pen: Pen
    spaced: bool  # from the one before


@dataclass(frozen=True)
class Glyphs:
    upright: list[Glyph]
    slanted: list[Glyph]  # such as a watermark, or a stamp in the margin
    quarters: int  # by which the page was turned


def read_glyphs(page: pypdfium2.PdfPage) -> Glyphs:
    glyphs, shown = list(_glyphs(page)), page.get_rotation()
    directions = Counter(round(glyph.pen.quarters) % 4 for glyph in glyphs)
    quarters = max(directions, key=directions.__getitem__, default=shown // 90)
    if quarters * 90 != shown:  # PDFium orders the characters as they are shown
        page.set_rotation(quarters * 90)
        glyphs = list(_glyphs(page, quarters))
        page.set_rotation(shown)
    elif quarters:
        glyphs = list(_glyphs(page, quarters))
    found = Glyphs([], [], quarters)
    for glyph in _with_ligatures_in_order(glyphs):
        tilt = abs((glyph.pen.quarters - quarters + 2) % 4 - 2)
        (found.upright if tilt < _MOST_TILT else found.slanted).append(glyph)
    return found


def is_right_to_left(text: str) -> bool:
    return (
        "\u0590" <= text[:1] <= "\u08ff"
        or "\ufb1d" <= text[:1] <= "\ufdcf"
        or "\ufe70" <= text[:1] <= "\ufefc"
    )


def _glyphs(page: pypdfium2.PdfPage, quarters: int = 0) -> Iterator[Glyph]:
    pens: dict[int, Pen] = {}
    rectangle, x, y = raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double()
    spaced = False
    with closing(page.get_textpage()) as text_page:
        handle = text_page.raw
        for index in range(text_page.count_chars()):
            code = raw.FPDFText_GetUnicode(handle, index)
            if code in (9, 32, 0xA0):
                spaced = True
                continue
            owner = raw.FPDFText_GetTextObject(handle, index)
            if not owner or (code in (10, 13) and not raw.FPDFText_HasUnicodeMapError(handle, index)):
                continue
            pen = pens.get(key := ctypes.addressof(owner.contents)) or pens.setdefault(
                key, _pen(handle, index, owner)
            )
            raw.FPDFText_GetLooseCharBox(handle, index, rectangle)
            raw.FPDFText_GetCharOrigin(handle, index, x, y)
            box = Box.between(rectangle.left, rectangle.bottom, rectangle.right, rectangle.top).turned(
                quarters
            )
            baseline = (y.value, -x.value, -y.value, x.value)[quarters]
            # A font that is drawn by its own program can state any size.
            size = pen.size if box.height / 4 < pen.size < box.height * 4 or not box.height else box.height
            unmapped = code > 0x7E and not pen.font and raw.FPDFText_HasUnicodeMapError(handle, index)
            yield Glyph(UNKNOWN if unmapped else _character(code, pen), box, baseline, size, pen, spaced)
            spaced = False


def _pen(handle: Any, index: int, owner: Any) -> Pen:
    matrix, name = raw.FS_MATRIX(), ctypes.create_string_buffer(128)
    raw.FPDFText_GetMatrix(handle, index, matrix)
    raw.FPDFText_GetFontInfo(handle, index, name, len(name), None)
    size, font = raw.FPDFText_GetFontSize(handle, index), name.value.decode("latin-1")
    return Pen(
        math.atan2(matrix.b * size, matrix.a * size) / (math.pi / 2),
        abs(size) * math.hypot(matrix.c, matrix.d),
        font_mark(font),
        "Dingbats" in font,
        raw.FPDFTextObj_GetTextRenderMode(owner) == raw.FPDF_TEXTRENDERMODE_INVISIBLE,
    )


def _character(code: int, pen: Pen) -> str:
    if code in _HYPHEN_MARKS or code == 0xAD:
        return "-"
    if code < 32 or code > 0x10FFFF:
        return UNKNOWN
    return _DINGBATS.get(chr(code), chr(code)) if pen.is_dingbats else chr(code)


def _with_ligatures_in_order(glyphs: list[Glyph]) -> Iterator[Glyph]:
    """PDFium reverses right-to-left text letter by letter, and so also within a glyph such as lam-alef."""
    for _, group in groupby(glyphs, lambda glyph: glyph.box):
        first, *rest = group
        letters = [first.text, *(glyph.text for glyph in rest)]
        first.text = "".join(reversed(letters) if is_right_to_left(first.text) else letters)
        yield first
