"""How each model scales an image into frames. Its size decides all, so tokens are counted undecoded."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from haloq.worker.files.layouts.vision import AnyVision, DeepseekVision, SmolVision
from haloq.worker.frontend.tokenizer import Marker

Size = tuple[int, int]  # width and height
FRAME = Marker("<image>")  # among a framing's segments, where a frame's positions go

_LOW_DETAIL_PIXELS = 512
_GREY = (127, 127, 127)
_AROUND, _WHOLE = Marker("<fake_token_around_image>"), Marker("<global-img>")


@dataclass(frozen=True)
class DeepseekFraming:
    """One frame: the image in its own proportions, in the middle of a grey canvas of whole patches."""

    source: Size  # the image's, or less for low detail
    canvas: Size
    inner: Size
    frame_tokens: int

    @classmethod
    def of(cls, layout: DeepseekVision, size: Size, low_detail: bool) -> "DeepseekFraming":
        width, height = size
        if low_detail and max(size) > _LOW_DETAIL_PIXELS:
            width, height = (max(1, round(side * _LOW_DETAIL_PIXELS / max(size))) for side in size)
        columns, rows = _patch_grid(layout, width, height)
        inner = across, down = columns * layout.patch_pixels, rows * layout.patch_pixels
        if width / height > across / down:
            inner = across, max(1, round(height / width * across))
        elif width / height < across / down:
            inner = max(1, round(width / height * down)), down
        return cls((width, height), (across, down), inner, _span_tokens(layout, columns, rows))

    @property
    def segments(self) -> list[str | Marker]:
        return [FRAME]

    @property
    def corner(self) -> Size:
        return round((self.canvas[0] - self.inner[0]) / 2), round((self.canvas[1] - self.inner[1]) / 2)

    def draw(self, image: Image.Image) -> NDArray[np.uint8]:
        canvas = Image.new("RGB", self.canvas, _GREY)
        canvas.paste(_scaled(image, [self.source, self.inner], Image.Resampling.BICUBIC), self.corner)
        return np.asarray(canvas)[None]


@dataclass(frozen=True)
class SmolFraming:
    """The image is stretched over a grid of square frames. One more shows all of it."""

    scaled: Size
    columns: int  # 0 for the last frame alone
    rows: int
    frame_pixels: int
    frame_tokens: int

    @classmethod
    def of(cls, layout: SmolVision, size: Size, low_detail: bool) -> "SmolFraming":
        """The order of operations is the reference's, since results often land on a whole number."""
        (width, height), longer, frame = size, layout.image_pixels, layout.frame_pixels
        shorter = int(longer / (width / height) if width >= height else longer * (width / height))
        shorter = max(shorter + shorter % 2, 1)
        scaled = (longer, shorter) if width >= height else (shorter, longer)
        ratio, along = scaled[0] / scaled[1], math.ceil(longer / frame)
        if scaled[0] >= scaled[1]:
            columns, rows = along, max(1, math.ceil(int(along * frame / ratio) / frame))
        else:
            columns, rows = max(1, math.ceil(int(along * frame * ratio) / frame)), along
        if low_detail or columns == rows == 1:
            columns = rows = 0
        return cls(scaled, columns, rows, frame, layout.frame_tokens)

    @property
    def segments(self) -> list[str | Marker]:
        segments: list[str | Marker] = []
        for row in range(1, self.rows + 1):
            for column in range(1, self.columns + 1):
                segments += [_AROUND, Marker(f"<row_{row}_col_{column}>"), FRAME]
            segments.append("\n" if row < self.rows else "\n\n")
        return [*segments, _AROUND, _WHOLE, FRAME, _AROUND]

    def draw(self, image: Image.Image) -> NDArray[np.uint8]:
        side, rows, columns, lanczos = self.frame_pixels, self.rows, self.columns, Image.Resampling.LANCZOS
        image = _scaled(image, [self.scaled, *([(columns * side, rows * side)] if rows else [])], lanczos)
        whole = np.asarray(_scaled(image, [(side, side)], lanczos))[None]
        if not rows:
            return whole
        parts = np.asarray(image).reshape(rows, side, columns, side, 3).swapaxes(1, 2)
        return np.concatenate([parts.reshape(-1, side, side, 3), whole])


Framing = DeepseekFraming | SmolFraming


def framing_of(layout: AnyVision, size: Size, low_detail: bool) -> Framing:
    if isinstance(layout, SmolVision):
        return SmolFraming.of(layout, size, low_detail)
    return DeepseekFraming.of(layout, size, low_detail)


def _patch_grid(layout: DeepseekVision, width: int, height: int) -> Size:
    """The order of operations is the reference's, since results often land on a whole number."""
    patch, merge, budget = layout.patch_pixels, layout.merge, layout.most_tokens - 2
    if width * height < layout.least_pixels:
        scale = (layout.least_pixels / (width * height)) ** 0.5
        width, height = int(width * scale), int(height * scale)
    columns, rows = math.ceil(width / patch), math.ceil(height / patch)
    if _span_tokens(layout, columns, rows) <= layout.most_tokens:
        return columns, rows
    # The numbers of token columns and rows, as fractions, that would use the budget exactly.
    ratio = height / width
    across = math.sqrt(budget / ratio + 0.25) - 0.5
    down = across * ratio
    if across < 1:
        return merge, merge * (budget // 2)
    if down < 1:
        return merge * (budget - 1), merge
    scale = min(int(across) * patch * merge / width, int(down) * patch * merge / height)
    return max(1, int(width * scale / patch)), max(1, int(height * scale / patch))


def _span_tokens(layout: DeepseekVision, columns: int, rows: int) -> int:
    return math.ceil(rows / layout.merge) * (math.ceil(columns / layout.merge) + 1) + 2


def _scaled(image: Image.Image, sizes: list[Size], resampling: Image.Resampling) -> Image.Image:
    for size in sizes:
        image = image if image.size == size else image.resize(size, resampling)
    return image
