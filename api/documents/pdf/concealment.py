"""Finds text that is drawn and yet cannot be seen: white on white, black on black, or painted over."""

import ctypes
from collections.abc import Sequence

import pypdfium2
from PIL import ImageChops
from pypdfium2 import raw

from haloq.api.documents.pdf.drawings import Drawings
from haloq.api.documents.pdf.glyphs import Glyph

_PIXELS = 1000  # of the page's longer side
_LEAST_TRACE = 8  # of 255


def concealed(
    page: pypdfium2.PdfPage, glyphs: Sequence[Glyph], drawings: Drawings, quarters: int
) -> list[Glyph]:
    """Clips and blends decide what shows, so the page is drawn with the suspects and without them."""
    suspects = [
        glyph
        for glyph in glyphs
        if not glyph.pen.invisible and drawings.may_conceal(glyph.box, glyph.owners[0], glyph.pen.shade)
    ]
    if not suspects:
        return []
    owners = {owner for glyph in suspects for owner in glyph.owners}
    bitmaps = []
    for is_drawn in (False, True):
        for owner in owners:
            raw.FPDFPageObj_SetIsActive(ctypes.cast(owner, raw.FPDF_PAGEOBJECT), is_drawn)
        bitmaps.append(page.render(_PIXELS / max(page.get_size()), draw_annots=False, may_draw_forms=False))
    traces = ImageChops.difference(*(bitmap.to_pil().convert("RGB") for bitmap in bitmaps))
    traces = traces.point(lambda level: level >= _LEAST_TRACE)
    pixel_at = bitmaps[0].get_posconv(page).to_bitmap

    def shows(glyph: Glyph) -> bool:
        box = glyph.box.turned(-quarters % 4)
        xs, ys = zip(pixel_at(box.left, box.bottom), pixel_at(box.right, box.top), strict=True)
        # A speck, such as a full stop in small print, must not go missing between the pixels.
        left, top, right, bottom = min(xs) - 1, min(ys) - 1, max(xs) + 1, max(ys) + 1
        within = (max(0, left), max(0, top), min(right, traces.width), min(bottom, traces.height))
        return traces.crop(within).getbbox() is not None

    return [glyph for glyph in suspects if not shows(glyph)]
