"""Images are known by their first bytes, and go to the worker as they are. Only it decodes them."""

import io
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from haloq.api.documents.content import MAX_IMAGE_BYTES, PAGE_PIXELS, Image, Label, Piece, Place, too_large

if TYPE_CHECKING:
    from PIL.Image import Image as Bitmap

_ORIENTATION = 0x0112
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "image/tiff": rb"II[*+]\0|MM\0[*+]",
    "image/heic": rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)",
}


def media_type(head: bytes) -> str | None:
    return next((name for name, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), None)


def read_image(data: bytes, kind: str) -> Iterator[Piece]:
    if kind == "image/tiff" and (pages := _tiff_pages(data)):
        yield from pages
    elif len(data) > MAX_IMAGE_BYTES:
        raise too_large(f"the image is larger than {MAX_IMAGE_BYTES // 2**20} MiB")
    else:
        yield Image(data, kind)


def size_on_paper(bitmap: "Bitmap") -> tuple[int, int]:
    """In square pixels, and never larger. A fax has twice as many dots across as down."""
    across, down = map(float, bitmap.info.get("dpi", (0, 0)))
    if bitmap.getexif().get(_ORIENTATION, 1) > 4:  # its size is already that of the turned page
        across, down = down, across
    if not (across > 0 and down > 0 and 1.1 < max(across / down, down / across) < 4.5):
        return bitmap.size
    coarser = min(across, down)
    return max(1, round(bitmap.width * coarser / across)), max(1, round(bitmap.height * coarser / down))


def _tiff_pages(data: bytes) -> Iterator[Piece] | None:
    """Scanners and faxes put a whole document in one TIFF, of which the worker would see the first page."""
    from PIL import Image as Bitmaps
    from PIL import ImageOps, ImageSequence

    def pages() -> Iterator[Piece]:
        for number, frame in enumerate(ImageSequence.Iterator(tiff), start=1):
            yield from (Place("page", number), Label(f"Page {number}"))
            size, page = size_on_paper(frame), ImageOps.exif_transpose(frame)
            if page.mode in ("1", "L", "RGB", "CMYK"):
                page = page.convert("L" if page.mode in "1L" else "RGB").resize(size)
                page.thumbnail((PAGE_PIXELS, PAGE_PIXELS))
                yield Image.of_page(page, number)
            else:  # the worker knows what to do about transparency and 16 bits
                file = io.BytesIO()
                page.resize(size, Bitmaps.Resampling.NEAREST).save(
                    file, "TIFF", compression="tiff_adobe_deflate"
                )
                yield Image(file.getvalue(), "image/tiff", number)

    tiff = Bitmaps.open(io.BytesIO(data))
    return pages() if getattr(tiff, "n_frames", 1) > 1 else None
