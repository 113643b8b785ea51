"""What the image encoders share: a transformer in which each patch sees all the patches of its frame.

The patches of several frames are packed into one run of rows, so that they share the products.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from haloq.native import KEY_TILE, Backend, Pages, Tensor, Type, row_bytes
from haloq.worker.files.layouts.vision.base import CHANNELS, VisionLayout
from haloq.worker.files.values import read_floats
from haloq.worker.layers.scratch import Scratch
from haloq.worker.memory.dense import dense_bytes, load_dense

Frame = NDArray[np.uint8]  # [height, width, channel]
Grid = tuple[int, int]  # rows and columns

_TILE_ROWS = 1024
_LEAST_GROUP_PAGES = 64
_PADDING_BYTES = 256  # of each piece of scratch


@dataclass(frozen=True)
class Patches:
    """A tile of rows. Its tensors are the same for every layer."""

    x: Tensor
    queries: Tensor
    positions: Tensor
    visible: Tensor
    keys: Pages
    angles: Tensor | None


class Encoder(ABC):
    # For each channel, what the encoder takes for each of the 256 bytes.
    pixel_values: NDArray[np.float32]

    def __init__(
        self, layout: VisionLayout, backend: Backend, on_progress: Callable[[], None] | None
    ) -> None:
        self.layout, self.backend = layout, backend
        self.scratch = Scratch(backend, _scratch_bytes(layout, backend.exact))
        matrices = {name: info for name, info in layout.tensors.items() if len(info.shape) > 1}
        self.weights = load_dense(backend, matrices, lambda _: on_progress() if on_progress else None)
        for name in layout.tensors.keys() - matrices.keys():
            self.weights[name] = self.scratch.put(read_floats(layout.tensors[name])[None])

    def fits(self, frames: list[Frame]) -> bool:
        """Whether they can be encoded together. One always can."""
        return sum(_pages(rows * columns) for rows, columns in map(self._grid, frames)) <= _group_pages(
            self.layout
        )

    def encode(self, frames: list[Frame], on_progress: Callable[[], None]) -> Generator[Tensor, None, None]:
        """Yields the text model's input for each frame's positions. Each is valid until the next is drawn."""
        grids = [self._grid(frame) for frame in frames]
        starts = np.cumsum([0, *(rows * columns for rows, columns in grids)]).tolist()
        with self.scratch.scope():
            # The last row stands for the patches beyond a frame's edge.
            x = self.scratch.take(starts[-1] + 1, self.layout.width)
            self.backend.zero(x.slice(starts[-1], x.rows))
            with self.scratch.scope():
                tiles = self._describe(x.slice(0, starts[-1]), grids)
                self._transform(tiles, np.concatenate([self._cut(frame) for frame in frames]), on_progress)
            for grid, start in zip(grids, starts, strict=False):
                with self.scratch.scope():
                    yield self.project(*self._merge(x, grid, start))

    @abstractmethod
    def embed(self, tile: Patches, pixels: Tensor) -> None:
        """Sets `tile.x`."""

    @abstractmethod
    def queries_keys_values(self, layer: int, tile: Patches) -> tuple[Tensor, Tensor]:
        """Sets `tile.queries`, and returns the other two."""

    @abstractmethod
    def after_attention(self, layer: int, x: Tensor, heads: Tensor) -> None:
        """Adds the heads' projection to x, and then the feed-forward step."""

    @abstractmethod
    def final_norm(self, x: Tensor) -> None: ...

    @abstractmethod
    def project(self, merged: Tensor, tokens: Grid) -> Tensor:
        """A row of `merged` holds a token's patches in reading order, end to end."""

    def angles(self, grid: Grid) -> NDArray[np.float32]:
        """The rotation of each patch, for an encoder that has one."""
        return np.empty((grid[0] * grid[1], 0), np.float32)

    def linear(self, x: Tensor, name: str, out: Tensor | None = None) -> Tensor:
        weight = self.weights[f"{name}.weight"]
        out = out or self.scratch.take(x.rows, weight.rows)
        self.backend.matmul(out, x, weight)
        if bias := self.weights.get(f"{name}.bias"):
            self.backend.add(out, bias, 1)
        return out

    def _transform(
        self, tiles: list[Patches], pixels: NDArray[np.uint8], on_progress: Callable[[], None]
    ) -> None:
        backend, scratch, head_size = self.backend, self.scratch, self.layout.head_size
        for index, tile in enumerate(tiles):
            own = pixels[index * _TILE_ROWS :][:_TILE_ROWS]
            channels = [table.take(own[:, channel]) for channel, table in enumerate(self.pixel_values)]
            with scratch.scope():
                self.embed(tile, scratch.put(np.concatenate(channels, axis=1)))
        for layer in range(self.layout.layers):
            for tile in tiles:
                on_progress()
                with scratch.scope():
                    keys, values = self.queries_keys_values(layer, tile)
                    backend.store_keys(keys, values, tile.positions, tile.keys, head_size)
            for tile in tiles:
                on_progress()
                with scratch.scope():
                    heads = scratch.take(tile.x.rows, tile.x.width)
                    backend.attention(
                        heads, tile.queries, tile.visible, tile.keys, head_size, head_size**-0.5
                    )
                    self.after_attention(layer, tile.x, heads)
        for tile in tiles:
            self.final_norm(tile.x)

    def _describe(self, x: Tensor, grids: list[Grid]) -> list[Patches]:
        """To attention, a frame is a sequence whose pages lie in the scratch."""
        put, entry_type = self.scratch.put, _entry_type(self.backend.exact)
        counts = np.array([rows * columns for rows, columns in grids], np.int32)
        table = np.zeros((len(grids), _pages(int(counts.max()))), np.int64)
        for row, pages in zip(table, map(_pages, counts.tolist()), strict=True):
            entries = self.scratch.take(pages * KEY_TILE, 2 * x.width, entry_type)
            row[:pages] = entries.address + entries.nbytes // pages * np.arange(pages)
        owners = np.arange(len(grids), dtype=np.int32).repeat(counts)
        positions = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
        angles = np.concatenate([self.angles(grid) for grid in grids])

        tiles = []
        for start in range(0, x.rows, _TILE_ROWS):
            stop = min(start + _TILE_ROWS, x.rows)
            own = owners[start:stop]
            starts = np.searchsorted(own, np.arange(own[0], own[-1] + 2)).astype(np.int32)
            tables = put(table[own[0] : own[-1] + 1]), put(starts), put(own - own[0])
            tile = Patches(
                x.slice(start, stop),
                self.scratch.take(stop - start, x.width),
                put(positions[start:stop]),
                put(counts[own]),
                Pages(*tables, 0, KEY_TILE, 2 * x.width, entry_type),
                put(angles[start:stop]) if angles.size else None,
            )
            tiles.append(tile)
        return tiles

    def _grid(self, frame: Frame) -> Grid:
        return frame.shape[0] // self.layout.patch_pixels, frame.shape[1] // self.layout.patch_pixels

    def _cut(self, frame: Frame) -> NDArray[np.uint8]:
        """[patch, channel, pixel]"""
        (rows, columns), side = self._grid(frame), self.layout.patch_pixels
        patches = frame.reshape(rows, side, columns, side, CHANNELS).transpose(0, 2, 4, 1, 3)
        return patches.reshape(rows * columns, CHANNELS, side * side)

    def _merge(self, x: Tensor, grid: Grid, start: int) -> tuple[Tensor, Grid]:
        side = self.layout.merge
        rows, columns = -(-grid[0] // side), -(-grid[1] // side)
        ids = np.full((rows * side, columns * side), x.rows - 1, np.int32)
        ids[: grid[0], : grid[1]] = start + np.arange(grid[0] * grid[1]).reshape(grid)
        merged = self.scratch.take(ids.size, x.width)
        by_token = ids.reshape(rows, side, columns, side).swapaxes(1, 2)
        self.backend.gather(merged, x, self.scratch.put(by_token.reshape(-1)))
        return merged.reshape(side * side * x.width), (rows, columns)


def encoder_bytes(layout: VisionLayout, exact: bool) -> int:
    """The weights, the scratch, and on the host three copies of a group's pixels and a tile's values."""
    pixel_bytes = (3 * _group_pages(layout) * KEY_TILE + 16 * _TILE_ROWS) * layout.patch_values
    return dense_bytes(layout.tensors) + _scratch_bytes(layout, exact) + pixel_bytes


def _scratch_bytes(layout: VisionLayout, exact: bool) -> int:
    pages, width = _group_pages(layout), layout.width
    rows, tiles = pages * KEY_TILE + 1, -(-pages * KEY_TILE // _TILE_ROWS)
    vectors = [info.shape[0] for info in layout.tensors.values() if len(info.shape) == 1]
    in_tile = max(layout.patch_values + width, 4 * width + 2 * layout.feed_forward_width)
    transformer = (
        rows * (row_bytes(_entry_type(exact), 2 * width) + 4 * (width + layout.head_size + 3))
        + tiles * pages * (8 * pages + 4)
        + 4 * _TILE_ROWS * in_tile
    )
    projection = 4 * (
        layout.frame_patches * (width + 1) + (layout.frame_tokens + 3) * (3 * layout.text_width + 8)
    )
    pieces = len(vectors) + pages + 8 * tiles + 16
    return 4 * (sum(vectors) + rows * width) + max(transformer, projection) + pieces * _PADDING_BYTES


def _group_pages(layout: VisionLayout) -> int:
    return max(_pages(layout.frame_patches), _LEAST_GROUP_PAGES)


def _pages(patches: int) -> int:
    return -(-patches // KEY_TILE)


def _entry_type(exact: bool) -> Type:
    return Type.F32 if exact else Type.F16
