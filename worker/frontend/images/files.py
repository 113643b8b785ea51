"""An image file in a data: URL. Its size comes from the header, and its pixels only when they are wanted."""

import base64
import hashlib
import io
import struct
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from haloq.api.documents.images import size_on_paper
from haloq.api.wire.errors import RequestError

MOST_FILE_BYTES = 32 * 2**20
# With these, decoding stays within the memory plan's DRAWING_BYTES.
MOST_PIXELS = 2**26
MOST_COSTLY_PIXELS = 36_000_000
MOST_PIXELS_A_SIDE = 65_535

_FORMATS = ("PNG", "JPEG", "HEIF", "WEBP", "GIF", "BMP", "TIFF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS = 5
_PNG_SIGNATURE_BYTES = 8
_MOST_PNG_CHUNKS = 2**16
_BAND_ROWS = 64

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)
# Pillow warns of large images and odd metadata. The first are refused here, and the second do no harm.
warnings.filterwarnings("ignore", module=r"PIL\.")


class ImageFile:
    """Raises `RequestError`, with a message that continues "The image ..."."""

    def __init__(self, url: str) -> None:
        self._data = _bytes_of(url)
        self.digest = hashlib.sha256(self._data).digest()
        with _clear_errors(), self._open() as image:
            most = MOST_COSTLY_PIXELS if _is_costly(image) else MOST_PIXELS
            if image.width * image.height > most or max(image.size) > MOST_PIXELS_A_SIDE:
                raise _too_large(f"{image.width:,} x {image.height:,}", most)
            self._orientation = self._read_orientation(image)
            sideways = self._orientation >= _FIRST_SIDEWAYS
            self._stored_size = image.size
            # Other formats state a resolution that viewers ignore.
            self._shown_size = size_on_paper(image) if image.format == "TIFF" else image.size
            self.size = self._shown_size[::-1] if sideways else self._shown_size

    def pixels(self) -> Image.Image:
        """The first frame: upright, on white, in RGB."""
        with _clear_errors():
            image = self._load()
            if image.mode in ("I", "F") or image.mode.startswith("I;16"):
                image = _with_eight_bits(image)
            if image.has_transparency_data:
                image = image if image.mode == "RGBA" else image.convert("RGBA")
                image = _on_white(image)
            image = image if image.mode == "RGB" else image.convert("RGB")
            if image.size != self._stored_size:
                raise ValueError("its size is not the one in its header")
            if image.size != self._shown_size:
                image = image.resize(self._shown_size, Image.Resampling.BOX)
            return image.transpose(_TURNS[self._orientation]) if self._orientation in _TURNS else image

    def _open(self) -> Image.Image:
        return Image.open(io.BytesIO(self._data), formats=_FORMATS)

    def _load(self) -> Image.Image:
        image = self._open()
        try:
            image.load()
        except Exception as error:
            # The error outlives this call, and must not keep the pixels.
            traceback.clear_frames(error.__traceback__)
            image.close()
            raise
        return image

    def _read_orientation(self, image: Image.Image) -> int:
        if image.format in ("TIFF", "HEIF"):
            return 1  # their decoders turn the image
        with suppress(Exception):  # the pixels are of use without their metadata
            if image.format == "PNG" and (exif := _png_exif(self._data)):
                image.info["exif"] = exif
            # The PNG class's own method would decode the image, to look for metadata behind it.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            if orientation in _TURNS:
                return int(orientation)
        return 1


def _bytes_of(url: str) -> bytes:
    header, _, encoded = url.partition(",")
    if header[:5].lower() != "data:" or header[-7:].lower() != ";base64":
        raise _refusal(
            "is not inline. A worker opens no path or URL: send the file as data:image/...;base64,..."
        )
    try:
        letters = encoded.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        if (nbytes := len(letters) * 3 // 4) > MOST_FILE_BYTES:
            raise _refusal(
                f"has {nbytes:,} bytes, past the limit of {MOST_FILE_BYTES >> 20} MiB. Scale it down"
            )
        data = base64.b64decode(letters + b"=" * (-len(letters) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise _refusal("is not valid base64") from None
    if not data:
        raise _refusal("is empty")
    return data


def _is_costly(image: Image.Image) -> bool:
    """Whether decoding can take more than 10 bytes a pixel."""
    if image.format == "TIFF":
        return image.mode not in ("1", "L", "P")
    if image.format == "HEIF":
        return bool(image.info.get("bit_depth", 8) > 8 or image.has_transparency_data)
    return image.format == "WEBP" or image.mode == "CMYK"


def _png_exif(data: bytes) -> bytes | None:
    offset = _PNG_SIGNATURE_BYTES
    for _ in range(_MOST_PNG_CHUNKS):
        if offset + 8 > len(data):
            break
        length, kind = struct.unpack_from(">I4s", data, offset)
        if kind == b"eXIf":
            return data[offset + 8 : offset + 8 + length]
        offset += length + 12
    return None


def _with_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep grey, not scale it. Floats end at 1, unless some are above that."""
    white = 65535 if image.mode != "F" else 1 if np.max(image.getextrema()) <= 1 else 255
    grey = np.empty((image.height, image.width), np.uint8)
    for top in range(0, image.height, _BAND_ROWS):
        band = np.asarray(image.crop((0, top, image.width, min(top + _BAND_ROWS, image.height))))
        scaled = np.nan_to_num(band * np.float32(255 / white)).clip(0, 255).round()
        grey[top : top + _BAND_ROWS] = np.where(band == image.info.get("transparency", np.nan), 255, scaled)
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    paper = Image.new("RGB", image.size, "white")
    paper.paste(image, mask=image)
    return paper


@contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise _refusal(
            "is not a PNG, JPEG, HEIC, WebP, GIF, BMP or TIFF file, or its header is broken"
        ) from None
    except Image.DecompressionBombError:
        raise _too_large("too many", MOST_PIXELS) from None
    except Exception as error:  # decoders fail in every way
        reason = " ".join(str(error).split()).rstrip(".")[:200] or type(error).__name__
        raise _refusal(f"is broken: {reason}") from None


def _too_large(pixels: str, most: int) -> RequestError:
    return _refusal(
        f"has {pixels} pixels. Its kind of file may have {most:,} in all "
        f"and {MOST_PIXELS_A_SIDE:,} a side. Scale it down"
    )


def _refusal(reason: str) -> RequestError:
    return RequestError(reason, "invalid_image", "messages")
