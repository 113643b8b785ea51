"""A PDF page by page: its text, or its picture if the text would miss what it says."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pypdfium2
from pypdfium2 import raw

from haloq.api.documents.content import PAGE_PIXELS, Image, Piece, Place, encrypted, unreadable

# A scan may carry a stamp or a page number as text. With more text than this, it has been through OCR.
_STAMP_CHARACTERS = 100
_UNMAPPED = re.compile("[\x00-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")


def read_pdf(path: Path) -> Iterator[Piece]:
    with path.open("rb") as file:
        try:
            document = pypdfium2.PdfDocument(file)
        except pypdfium2.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                raise encrypted("PDF") from None
            raise unreadable("the PDF is damaged or incomplete") from None
        with closing(document):
            document.init_forms()
            for index in range(len(document)):
                with closing(document[index]) as page:
                    yield Place("page", index + 1)
                    yield _read_page(page, index + 1)


def _read_page(page: pypdfium2.PdfPage, number: int) -> Piece:
    if page.formenv:
        # What was typed into a form is no part of the page's text until then.
        raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
        page = page.pdf[number - 1]
    with closing(page.get_textpage()) as characters:
        # PDFium marks a hyphen at the end of a line, and joins the two lines.
        text: str = characters.get_text_range().replace("\ufffe", "").replace("\x02", "").strip()
    legible = text and len(_UNMAPPED.findall(text)) < len(text) / 4
    if legible and (len(text) > _STAMP_CHARACTERS or _share_of_images(page) < 0.25):
        return _UNMAPPED.sub("", text)
    if not text and next(page.get_objects(), None) is None:
        return ""
    bitmap = page.render(scale=PAGE_PIXELS / max(page.get_size())).to_pil().convert("RGB")
    darkest, lightest = bitmap.convert("L").getextrema()
    return Image.of_page(bitmap, number) if darkest != lightest else ""


def _share_of_images(page: pypdfium2.PdfPage) -> float:
    """An image inside a form object has its own coordinates, so the whole object counts."""
    area, outermost = 0.0, None
    for item in page.get_objects():
        if item.level == 0:
            outermost = item
        if item.type == raw.FPDF_PAGEOBJ_IMAGE and outermost is not None:
            left, bottom, right, top = outermost.get_bounds()
            area, outermost = area + (right - left) * (top - bottom), None
    width, height = page.get_size()
    return float(area / (width * height))
