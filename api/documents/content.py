"""What a reader gives, and how much of it one file may hold."""

import io
from bisect import bisect_right
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class Place:
    """A page, slide or sheet. From a reader, it says that what follows stands there."""

    unit: str = "page"
    number: int | None = None  # from 1. None in a format that has no pages
    attachment: str = ""  # its name, within a mail

    def __str__(self) -> str:
        numbered = f"{self.unit} {self.number}" if self.number else ""
        return ", ".join(filter(None, [self.attachment, numbered]))


Piece = str | Image | Note | Place


@dataclass
class Document:
    parts: list[str | Image] = field(default_factory=list)  # what the model gets, in order
    notes: list[str] = field(default_factory=list)
    places: list[tuple[int, Place]] = field(default_factory=list)  # each with its first offset in `text`

    @property
    def text(self) -> str:
        """The text parts with nothing between them, so leaving out an image moves no offset."""
        return "".join(part for part in self.parts if isinstance(part, str))

    def place_at(self, offset: int) -> Place:
        index = bisect_right(self.places, offset, key=lambda entry: entry[0])
        return self.places[index - 1][1] if index else Place()


def unreadable(reason: str) -> RequestError:
    return RequestError(reason, "unreadable_file")


def encrypted(kind: str) -> RequestError:
    return RequestError(f"the {kind} is encrypted: save a copy without its password", "encrypted_file")


def too_large(reason: str) -> RequestError:
    return RequestError(reason, "file_too_large")
