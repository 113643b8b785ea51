"""Encodes a prompt that has images, and leaves their positions for the engine to fill."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from haloq.api.wire.errors import RequestError
from haloq.api.wire.fields import invalid
from haloq.api.wire.messages import ImageUrl
from haloq.worker.files.layouts.vision import AnyVision, DeepseekVision
from haloq.worker.frontend.formats import Segment
from haloq.worker.frontend.images.files import ImageFile
from haloq.worker.frontend.images.framing import FRAME, Framing, framing_of
from haloq.worker.frontend.tokenizer import Marker, Tokenizer
from haloq.worker.layers.image import Image

MOST_IMAGES = 600


class ImagePrompts:
    def __init__(self, layout: AnyVision, tokenizer: Tokenizer) -> None:
        self._layout, self._tokenizer = layout, tokenizer
        # The jobs that ask about one image hold one copy of it.
        self._files: WeakValueDictionary[bytes, ImageFile] = WeakValueDictionary()

    @property
    def image_token(self) -> int:
        """The id that the model's makers give an image's positions."""
        if isinstance(self._layout, DeepseekVision):
            return self._layout.image_token
        return self._tokenizer.marker_id(FRAME)

    def encode(self, segments: Sequence[Segment]) -> tuple[list[int], tuple[Image, ...]]:
        if (count := sum(isinstance(segment, ImageUrl) for segment in segments)) > MOST_IMAGES:
            raise invalid("messages", f"there are {count} images, and the limit is {MOST_IMAGES}")
        tokens: list[int] = []
        images: list[Image] = []
        text: list[str | Marker] = []  # not yet encoded, since neighbouring texts are encoded as one
        for segment in segments:
            if not isinstance(segment, ImageUrl):
                text.append(segment)
                continue
            name = "the image" if count == 1 else f"image {len(images) + 1}"
            with _named(name):
                file = ImageFile(segment.url)
            file = self._files.setdefault(file.digest, file)
            framing = framing_of(self._layout, file.size, segment.detail == "low")
            digest, starts = hashlib.sha256(file.digest + repr(framing).encode()).digest(), list[int]()
            for piece in framing.segments:
                if piece != FRAME:
                    text.append(piece)
                    continue
                tokens += self._tokenizer.encode_segments(text)
                starts.append(len(tokens))
                tokens += stand_in_ids(digest, len(starts), framing.frame_tokens)
                text = []
            images.append(Image(digest, tuple(starts), framing.frame_tokens, partial(_draw, file, framing)))
        return tokens + self._tokenizer.encode_segments(text), tuple(images)


def stand_in_ids(digest: bytes, frame: int, count: int) -> list[int]:
    """Negative, with 31 bits of the image's hash in each."""
    stream = hashlib.shake_128(digest + frame.to_bytes(4, "little")).digest(4 * count)
    ids: list[int] = (np.frombuffer(stream, "<i4") | np.int32(-(2**31))).tolist()
    return ids


def _draw(file: ImageFile, framing: Framing) -> NDArray[np.uint8]:
    # Not by its number: requests that share it also share this error.
    with _named(f"the image of {file.size[0]} x {file.size[1]} pixels"):
        return framing.draw(file.pixels())


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"messages: {name} {error.message}", error.code, error.param) from None
