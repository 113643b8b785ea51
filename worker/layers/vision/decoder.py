"""Decodes the next few images on a thread of its own, while the engine computes."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from haloq.worker.files.layouts.vision import VisionLayout
from haloq.worker.layers.image import Image

# Whoever makes an `Image` sees to it that drawing it takes no more.
DRAWING_BYTES = 656 * 2**20
_AHEAD_BYTES = 48 * 2**20
_MOST_AHEAD = 16


class Decoder:
    def __init__(self, layout: VisionLayout) -> None:
        self._count = _images_ahead(layout)
        self._thread = ThreadPoolExecutor(1, "haloq-images")
        self._drawn: dict[bytes, Future[NDArray[np.uint8]]] = {}

    def expect(self, images: Iterable[Image]) -> None:
        """Starts on the first few of these, and forgets all others."""
        wanted: dict[bytes, Image] = {}
        for image in images:
            wanted.setdefault(image.digest, image)
            if len(wanted) == self._count:
                break
        for digest in self._drawn.keys() - wanted.keys():
            self._drawn.pop(digest).cancel()
        for digest, image in wanted.items():
            if digest not in self._drawn:
                self._drawn[digest] = self._thread.submit(image.draw)

    def frames(self, image: Image) -> NDArray[np.uint8]:
        """Waits for the first image that is expected."""
        return self._drawn[image.digest].result()


def decoder_bytes(layout: VisionLayout) -> int:
    return DRAWING_BYTES + _images_ahead(layout) * _image_bytes(layout)


def _images_ahead(layout: VisionLayout) -> int:
    return min(max(_AHEAD_BYTES // _image_bytes(layout), 2), _MOST_AHEAD)


def _image_bytes(layout: VisionLayout) -> int:
    return layout.image_frames * layout.frame_patches * layout.patch_values
