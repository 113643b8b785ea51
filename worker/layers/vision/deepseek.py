"""DeepSeek V4.1's encoder: rotary attention in two dimensions, gated feed-forward steps, and an aligner."""

from collections.abc import Callable
from math import inf

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend, Tensor, rotary_angles
from haloq.worker.files.layouts.vision.base import CHANNELS
from haloq.worker.files.layouts.vision.deepseek import DeepseekVision
from haloq.worker.layers.vision.encoder import Encoder, Grid, Patches

_DELIMITERS = ("image_start", "image_newline", "image_end")
_REORDERED_ROWS = 256  # at a time


class DeepseekEncoder(Encoder):
    def __init__(
        self, layout: DeepseekVision, backend: Backend, on_progress: Callable[[], None] | None
    ) -> None:
        super().__init__(layout, backend, on_progress)
        values = ((np.arange(256) / 255 - 0.5) / 0.5).astype(np.float32)
        self.pixel_values = np.tile(_rounded_to_bf16(values), (CHANNELS, 1))
        steps = layout.head_size // 4
        self._frequencies = np.array(
            [layout.rope_base ** (-step / steps) for step in range(steps)], np.float32
        )
        for layer in range(layout.layers):
            self._split_attention(f"vision.blocks.{layer}.attn")
        self._reorder_aligner()

    def embed(self, tile: Patches, pixels: Tensor) -> None:
        self.linear(pixels, "vision.patch_embed.proj", tile.x)

    def angles(self, grid: Grid) -> NDArray[np.float32]:
        """The first half of a head's pairs turns with the patch's row, and the second with its column."""
        places = np.indices(grid, np.int32).reshape(2, -1)
        return np.concatenate([rotary_angles(place, self._frequencies) for place in places], axis=1)

    def queries_keys_values(self, layer: int, tile: Patches) -> tuple[Tensor, Tensor]:
        block = f"vision.blocks.{layer}"
        normed = self._norm(tile.x, f"{block}.norm1")
        self.linear(normed, f"{block}.attn.q", tile.queries)
        keys = self.linear(normed, f"{block}.attn.k")
        assert tile.angles
        for heads in (tile.queries, keys):
            self.backend.rotate(heads, tile.angles, self.layout.head_size, 0, False)
        return keys, self.linear(normed, f"{block}.attn.v")

    def after_attention(self, layer: int, x: Tensor, heads: Tensor) -> None:
        block, hidden = f"vision.blocks.{layer}", self.layout.feed_forward_width
        self.backend.add(x, self.linear(heads, f"{block}.attn.wo"), 1)
        both = self.linear(self._norm(x, f"{block}.norm2"), f"{block}.mlp.w1")
        gate = both.columns(0, hidden)
        self.backend.swiglu(gate, gate, both.columns(hidden, 2 * hidden), inf)
        self.backend.add(x, self.linear(gate, f"{block}.mlp.w2"), 1)

    def final_norm(self, x: Tensor) -> None:
        self._norm(x, "vision.norm", x)

    def project(self, merged: Tensor, tokens: Grid) -> Tensor:
        """The start, each row of tokens with a newline after it, and the end."""
        hidden = self.linear(merged, "aligner.w1")
        self.backend.gelu(hidden, False)
        count = merged.rows
        table = self.scratch.take(count + len(_DELIMITERS), hidden.width)
        self.linear(hidden, "aligner.w2", table.slice(0, count))
        self.backend.copy(
            [(table.slice(row, row + 1), self.weights[name]) for row, name in enumerate(_DELIMITERS, count)]
        )
        start, newline, end = range(count, table.rows)
        rows = np.pad(np.arange(count).reshape(tokens), ((0, 0), (0, 1)), constant_values=newline)
        ids = np.array([start, *rows.flat, end], np.int32)
        span = self.scratch.take(len(ids), table.width)
        self.backend.gather(span, table, self.scratch.put(ids))
        return span

    def _norm(self, x: Tensor, name: str, out: Tensor | None = None) -> Tensor:
        out = out or self.scratch.take(x.rows, x.width)
        self.backend.rms_norm(out, x, self.weights[f"{name}.weight"], self.layout.norm_epsilon)
        return out

    def _split_attention(self, prefix: str) -> None:
        """The file rotates value i of a head with value i + head_size / 2. Here those become neighbours."""
        layout, width = self.layout, self.layout.width
        weight, bias = (self.weights[f"{prefix}.wqkv.{part}"] for part in ("weight", "bias"))
        for outputs in (weight.slice(0, 2 * width), bias.reshape(1).slice(0, 2 * width)):
            halves = self.backend.download(outputs).reshape(2 * layout.heads, 2, layout.head_size // 2, -1)
            self.backend.upload(outputs, halves.swapaxes(1, 2))
        for third, name in enumerate("qkv"):
            self.weights[f"{prefix}.{name}.weight"] = weight.slice(third * width, (third + 1) * width)
            self.weights[f"{prefix}.{name}.bias"] = bias.columns(third * width, (third + 1) * width)

    def _reorder_aligner(self) -> None:
        """The file takes a token's values channel by channel, and we have them patch by patch."""
        weight, layout = self.weights["aligner.w1.weight"], self.layout
        for start in range(0, weight.rows, _REORDERED_ROWS):
            rows = weight.slice(start, min(start + _REORDERED_ROWS, weight.rows))
            values = self.backend.download(rows).reshape(rows.rows, layout.width, layout.merge**2, -1)
            self.backend.upload(rows, values.swapaxes(1, 2))


def _rounded_to_bf16(values: NDArray[np.float32]) -> NDArray[np.float32]:
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32)
