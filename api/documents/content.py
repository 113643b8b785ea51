"""What a reader gives, and how much of it one file may hold."""

import base64
import io
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING

from haloq.api.wire.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image as Bitmap

MAX_FILE_BYTES = 512 * 2**20
MAX_TEXT_CHARACTERS = 32 * 2**20
MAX_IMAGE_BYTES = 32 * 2**20
MAX_PAGES_BYTES = 64 * 2**20  # of all the images of one file
MAX_DEPTH = 5  # of files within files
PAGE_PIXELS = 1600  # the longer side of a scanned page


@dataclass(frozen=True)
class Image:
    data: bytes
    media_type: str
    page: int | None = None  # set for a page of a longer document

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"

    @classmethod
    def of_page(cls, bitmap: "Bitmap", page: int) -> "Image":
        file = io.BytesIO()
        bitmap.save(file, "JPEG", quality=85)
        return cls(file.getvalue(), "image/jpeg", page)


@dataclass(frozen=True)
class Note:
    """What the user should know about how the file was read, at the latest `Place`."""

    text: str


@dataclass(frozen=True)
class Label:
    """A line of ours, such as `Page 2`, which the model sees in brackets."""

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


Piece = str | Image | Note | Label | Place


class PdfPages(StrEnum):
    TEXT = "text"
    IMAGES = "images"
    BOTH = "both"


@dataclass(frozen=True)
class Reading:
    """What a reader gets beside the bytes."""

    read_any: Callable[[bytes, str, "Reading"], Iterator[Piece]]
    encoding: str | None = None
    pdf: PdfPages = PdfPages.TEXT
    depth: int = 0

    def inner(self, data: bytes, name: str) -> Iterator[Piece]:
        """Reads a file that lies within this one."""
        if self.depth >= MAX_DEPTH:
            raise too_large(f"files lie within files more than {MAX_DEPTH} deep")
        return self.read_any(data, name, replace(self, depth=self.depth + 1))


@dataclass
class Document:
    parts: list[str | Image] = field(default_factory=list)  # what the model gets, in order
    notes: list[str] = field(default_factory=list)
    places: list[tuple[int, Place]] = field(default_factory=list)  # each with its first offset in `text`
    image_places: list[Place] = field(default_factory=list)  # one for each image
    has_text: bool = False  # beside the labels

    @property
    def text(self) -> str:
        """The text parts with nothing between them, so leaving out an image moves no offset."""
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def dispensable_images(self) -> list[str]:
        """Where its images stand, if it has text that a model without vision can read without them."""
        return [str(place) or "a picture" for place in self.image_places] if self.has_text else []

    def place_at(self, offset: int) -> Place:
        index = bisect_right(self.places, offset, key=lambda entry: entry[0])
        return self.places[index - 1][1] if index else Place()


def unreadable(reason: str) -> RequestError:
    return RequestError(reason, "unreadable_file")


def encrypted(kind: str) -> RequestError:
    return RequestError(f"the {kind} is encrypted: save a copy without its password", "encrypted_file")


def too_large(reason: str) -> RequestError:
    return RequestError(reason, "file_too_large")


def unsupported(reason: str) -> RequestError:
    return RequestError(reason, "unsupported_file")


def worded(error: Exception) -> RequestError:
    """A parser can fail in any way."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, OSError) and error.strerror:
        return unreadable(f"cannot read the file: {error.strerror}")
    return unreadable(f"the file is damaged ({type(error).__name__}: {str(error)[:200]})")
