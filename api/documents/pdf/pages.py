"""A PDF page by page: its text, and its picture where the text may miss what it says."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise

import pypdfium2
from pypdfium2 import raw

from haloq.api.documents.content import (
    PAGE_PIXELS,
    Image,
    Label,
    Note,
    PdfPages,
    Piece,
    Place,
    Reading,
    encrypted,
    unreadable,
)
from haloq.api.documents.notation import HIDDEN_TEXT, PICTURES, UNKNOWN, spell, tick
from haloq.api.documents.pdf.annotations import read_annotations, xfa_values
from haloq.api.documents.pdf.concealment import concealed
from haloq.api.documents.pdf.drawings import Drawings
from haloq.api.documents.pdf.geometry import Box
from haloq.api.documents.pdf.glyphs import Glyph, Glyphs, read_glyphs
from haloq.api.documents.pdf.layout import page_text
from haloq.api.documents.pdf.phrases import Phrase, read_phrases

# A scan may carry stamps as text: the share of the page that is picture, and the most characters beside it.
_THIN_LAYERS = ((0.25, 100), (0.6, 600))
_LEAST_PICTURE, _LEAST_SCAN = 0.001, 0.1  # of the page
_FIGURE_POINTS = 200
_TICKS = "xX\xd7✓✔✕✖✗✘●■•\uf0fb\uf0fc"
_WORD = re.compile(r"\W{0,2}(?:[^\W\d_]{2,}(?:\W[^\W\d_]+)*|[aAI]|\d[\d.,:/-]*[a-z]{0,3})\W{0,2}")


def read_pdf(data: bytes, reading: Reading) -> Iterator[Piece]:
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise encrypted("PDF") from None
        raise unreadable("the PDF is damaged or incomplete") from None
    with closing(document):
        if document.count_attachments():
            yield Note("files that are attached to the PDF are left out")
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            yield Note("a dynamic XFA form: its values are read under their field names, without its wording")
            yield "\n".join(xfa_values(document))
        document.init_forms()
        for number in range(1, len(document) + 1):
            yield Place("page", number)
            if len(document) > 1:
                yield Label(f"Page {number}")
            with closing(document[number - 1]) as page:
                yield from _read_page(page, number, reading.pdf)


def _read_page(page: pypdfium2.PdfPage, number: int, wanted: PdfPages) -> Iterator[Piece]:
    if wanted is PdfPages.IMAGES:
        yield from _rendered(page, number)
        return
    glyphs = read_glyphs(page)
    drawings = Drawings(page, glyphs.quarters)
    paper = Box(*page.get_bbox()).turned(glyphs.quarters)
    pictured = drawings.picture_area / (paper.width * paper.height)
    on_paper = [glyph for glyph in glyphs.upright if paper.holds_middle_of(glyph.box)]
    unseen = concealed(page, on_paper, drawings, glyphs.quarters)
    # With a picture, invisible text is what OCR has made of it.
    invisible = [glyph for glyph in on_paper if glyph.pen.invisible]
    is_ocr = pictured > _LEAST_SCAN and 2 * _length([*invisible, *unseen]) > _length(on_paper)
    hidden = {id(glyph) for glyph in [*unseen, *(invisible if pictured <= _LEAST_SCAN else ())] if not is_ocr}
    seen = [glyph for glyph in on_paper if id(glyph) not in hidden]
    if len(seen) < len(glyphs.upright):
        yield HIDDEN_TEXT
    elif invisible and not is_ocr:
        yield Note("invisible text is read too, since it may be the OCR text of a picture")
    marked_text, left_out = _text(page, glyphs, seen, drawings)
    *unknown, text = spell(marked_text)
    assert isinstance(text, str)
    doubt = _doubt(text, is_ocr, pictured, drawings)
    if text.count(UNKNOWN) <= len(text) / 4:
        yield from (*unknown, text)
    if doubt or wanted is PdfPages.BOTH or (left_out and not text):
        images = list(_rendered(page, number))
        yield from images
        yield from [doubt] if doubt and images else []
        return
    yield from left_out
    if is_ocr:
        yield Note("a scan, read by the OCR text that it carries, which may have errors")
    elif pictured > _LEAST_PICTURE:
        yield PICTURES
    elif drawings.curves > _FIGURE_POINTS:
        yield Note("drawings are left out")


def _length(glyphs: Sequence[Glyph]) -> int:
    return sum(len(glyph.text) for glyph in glyphs)


def _text(
    page: pypdfium2.PdfPage, glyphs: Glyphs, seen: Sequence[Glyph], drawings: Drawings
) -> tuple[str, list[Note]]:
    typed = _typed_ticks(seen, drawings.squares())
    seen = [glyph for glyph in seen if glyph not in typed.values()] if typed else seen
    added = [Phrase.in_box(tick(ticked), box) for box, ticked in drawings.check_boxes(typed)]
    notes = []
    for item in read_annotations(page, glyphs.quarters):
        if isinstance(item, Phrase):
            added.append(item)
        elif isinstance(item, Note):
            notes.append(item)
        else:
            drawings.add_rule(item)
    slanted = [letter for glyph in glyphs.slanted for letter in glyph.letters()]
    text = f"{page_text(read_phrases(seen, drawings), added)}\n\n{_in_drawn_order(slanted)}".strip()
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), notes


def _typed_ticks(glyphs: Sequence[Glyph], squares: Sequence[Box]) -> dict[Box, Glyph]:
    """By their square. Where squares of that size hold other letters, an X is a letter too."""
    letters = [glyph for glyph in glyphs if len(glyph.text) == 1] if squares else []
    held = {square: glyph for square in squares for glyph in letters if square.holds_middle_of(glyph.box)}
    ticks = {square: glyph for square, glyph in held.items() if glyph.text in _TICKS}
    lettered = {round(square.width) for square in held.keys() - ticks.keys()}
    return {square: glyph for square, glyph in ticks.items() if round(square.width) not in lettered}


def _in_drawn_order(glyphs: Sequence[Glyph]) -> str:
    texts = [glyph.text for glyph in glyphs[:1]]
    for before, glyph in pairwise(glyphs):
        jumps = math.dist(before.box[:2], glyph.box[:2]) > 1.5 * glyph.pen.size
        texts += [" " * (glyph.spaced or jumps), glyph.text]
    return "".join(texts)


def _doubt(text: str, is_ocr: bool, pictured: float, drawings: Drawings) -> Note | None:
    """Why the page must also go as an image."""
    if not text:
        return None if drawings.is_blank else Note("a scan or a picture, without text")
    if text.count(UNKNOWN) > len(text) / 4:
        return Note("the text cannot be decoded, so only the page's image can be read")
    words = text.replace("|", " ").split()
    least_legible = 0.7 if is_ocr else 0.5 if pictured >= _THIN_LAYERS[-1][0] else 0
    if least_legible and sum(bool(_WORD.fullmatch(word[:40])) for word in words) < least_legible * len(words):
        return Note("a scan under a garbled layer of OCR text")
    outlined = drawings.curves > 10 * _FIGURE_POINTS and len(text) <= _THIN_LAYERS[-1][1]
    if outlined or any(pictured >= share and len(text) <= most for share, most in _THIN_LAYERS):
        return Note("a scan or a picture, under a thin layer of text")
    return None


def _rendered(page: pypdfium2.PdfPage, number: int) -> Iterator[Image]:
    """Nothing, if the page is blank."""
    bitmap = page.render(scale=PAGE_PIXELS / max(page.get_size())).to_pil().convert("RGB")
    darkest, lightest = bitmap.convert("L").getextrema()
    if darkest != lightest:
        yield Image.of_page(bitmap, number)
