"""Puts the vectors of images into a pass. Each frame that its rows touch is encoded once."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from haloq.api.wire.errors import RequestError
from haloq.native import Tensor
from haloq.worker.files.layouts.vision import VisionLayout
from haloq.worker.layers.batch import Batch, ChunkPart
from haloq.worker.layers.image import Image
from haloq.worker.layers.vision.decoder import Decoder, decoder_bytes
from haloq.worker.layers.vision.encoder import Encoder, Frame, encoder_bytes
from haloq.worker.memory.counters import Counters

# A sweep may end inside a frame. The vectors of the last few such frames are kept for the next.
_KEPT_FRAMES = 2
_MOST_EXPECTED = 256


@dataclass
class _Wanted:
    image: Image
    index: int
    # Rows of the pass, and which of the frame's positions is their first.
    uses: list[tuple[ChunkPart, int]] = field(default_factory=list)

    @property
    def key(self) -> tuple[bytes, int]:
        return self.image.digest, self.index


class ImageInputs:
    def __init__(self, encoder: Encoder, counters: Counters) -> None:
        self.encoder, self._counters = encoder, counters
        self._decoder = Decoder(encoder.layout)
        self.encoding = False  # another pass cannot use the encoder meanwhile
        self._expected: list[Image] = []
        self._kept: dict[tuple[bytes, int], NDArray[np.float32]] = {}

    def expect(self, images: Iterable[Image]) -> None:
        """The images of this pass and the next ones, in their likely order."""
        self._expected = list(islice(images, _MOST_EXPECTED))
        self._decoder.expect(self._expected)

    def fill(self, out: Tensor, batch: Batch, on_progress: Callable[[], None]) -> None:
        """Writes the images' rows. A chunk whose image is broken is cancelled, and gets the error."""
        to_encode = []
        for wanted in _wanted_frames(batch):
            if wanted.key in self._kept:
                with self.encoder.scratch.scope():
                    self._write(out, wanted, self.encoder.scratch.put(self._kept[wanted.key]))
            else:
                to_encode.append(wanted)
        if to_encode:
            self.encoding = True
            try:
                self._draw_and_encode(out, to_encode, on_progress)
            finally:
                self.encoding = False
            on_progress()

    def _draw_and_encode(self, out: Tensor, queue: list[_Wanted], on_progress: Callable[[], None]) -> None:
        digests = {wanted.image.digest for wanted in queue}
        later = [image for image in self._expected if image.digest not in digests]
        group: list[_Wanted] = []
        frames: list[Frame] = []
        for place, wanted in enumerate(queue):
            if all(part.chunk.cancelled for part, _ in wanted.uses):
                continue
            self._decoder.expect(chain((each.image for each in queue[place:]), later))
            try:
                frame = self._decoder.frames(wanted.image)[wanted.index].copy()
            except RequestError as error:
                for part, _ in wanted.uses:
                    part.chunk.cancelled, part.chunk.error = True, error
                continue
            if not self.encoder.fits([*frames, frame]):
                self._encode(out, group, frames, on_progress)
                group, frames = [], []
            group.append(wanted)
            frames.append(frame)
        if group:
            self._encode(out, group, frames, on_progress)

    def _encode(
        self, out: Tensor, group: list[_Wanted], frames: list[Frame], on_progress: Callable[[], None]
    ) -> None:
        with closing(self.encoder.encode(frames, on_progress)) as spans:
            for wanted, span in zip(group, spans, strict=True):
                self._write(out, wanted, span)
                self._counters.images += wanted.index == len(wanted.image.starts) - 1
                if any(first + part.rows < span.rows for part, first in wanted.uses):
                    self._kept[wanted.key] = self.encoder.backend.download(span)
                    self._kept = dict(list(self._kept.items())[-_KEPT_FRAMES:])

    def _write(self, out: Tensor, wanted: _Wanted, span: Tensor) -> None:
        for part, first in wanted.uses:
            ids = np.arange(first, first + part.rows, dtype=np.int32).repeat(out.width // span.width)
            with self.encoder.scratch.scope():
                rows = out.slice(part.row, part.row + part.rows).reshape(span.width)
                self.encoder.backend.gather(rows, span, self.encoder.scratch.put(ids))


def vision_bytes(layout: VisionLayout, exact: bool) -> int:
    kept_bytes = (_KEPT_FRAMES + 1) * layout.frame_tokens * layout.text_width * 4
    return encoder_bytes(layout, exact) + decoder_bytes(layout) + kept_bytes


def _wanted_frames(batch: Batch) -> Iterable[_Wanted]:
    frames: dict[tuple[bytes, int], _Wanted] = {}
    for part in batch.parts:
        for image in part.chunk.images:
            for index, start in enumerate(image.starts):
                first, stop = max(start, part.start), min(start + image.frame_tokens, part.stop)
                if first < stop:
                    wanted = frames.setdefault((image.digest, index), _Wanted(image, index))
                    wanted.uses.append((part.narrow(first, stop), first - start))
    return frames.values()
