"""What a reader gives, and how much of it one file may hold."""

import io
from dataclasses import dataclass
from typing import TYPE_CHECKING

from haloq.api.wire.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image as Bitmap

MAX_FILE_BYTES = 512 * 2**20
MAX_TEXT_CHARACTERS = 32 * 2**20
MAX_IMAGE_BYTES = 32 * 2**20
MAX_PAGES_BYTES = 64 * 2**20  # of all the images of one file
PAGE_PIXELS = 1600  # the longer side of a scanned page


@dataclass(frozen=True)
class Image:
    data: bytes
    media_type: str
    page: int | None = None  # set for a page of a longer document

    @classmethod
    def of_page(cls, bitmap: "Bitmap", page: int) -> "Image":
        file = io.BytesIO()
        bitmap.save(file, "JPEG", quality=85)
        return cls(file.getvalue(), "image/jpeg", page)


@dataclass(frozen=True)
class Note:
    """What the user should know about how the file was read."""

    text: str


Piece = str | Image | Note


def unreadable(reason: str) -> RequestError:
    return RequestError(reason, "unreadable_file")


def encrypted(kind: str) -> RequestError:
    return RequestError(f"the {kind} is encrypted: save a copy without its password", "encrypted_file")


def too_large(reason: str) -> RequestError:
    return RequestError(reason, "file_too_large")
