"""The rows of one pass through a model: chunks of many sequences, packed together and cut into tiles."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.api.wire.errors import RequestError
from haloq.native import Tensor
from haloq.worker.layers.image import Image
from haloq.worker.memory.pages import State

TILE_ROWS = 512
# Each tile reads the dense weights again, which on a GPU takes as long as the products of some hundred rows.
_GPU_TILE_ROWS = 2048
# Fewer rows leave most of a large card idle in a product with a small matrix.
_CARD_TILE_ROWS = 4096

# What a layer needs to know of a tile's rows. Equal functions are taken to give equal values.
Input = Callable[["Tile"], NDArray[Any]]


def tile_rows_for(on_gpu: bool, discrete: bool) -> int:
    return _CARD_TILE_ROWS if discrete else _GPU_TILE_ROWS if on_gpu else TILE_ROWS


class ByPosition(ABC):
    """An `Input` that depends on the rows' positions alone."""

    @abstractmethod
    def at(self, positions: NDArray[np.int32]) -> NDArray[Any]: ...

    def __call__(self, tile: "Tile") -> NDArray[Any]:
        return self.at(tile.positions)


@dataclass(eq=False)
class Chunk:
    """Positions `start` to `stop` of a sequence, whose state holds all before and has pages for these."""

    state: State
    tokens: NDArray[np.int32]  # from position 0 on; negative at the positions of images
    start: int
    stop: int
    first_needed: int  # from this position on, rows must pass every layer. It may lie in a later chunk
    first_logit: int  # from this position on, logits are wanted
    images: tuple[Image, ...] = ()
    cancelled: bool = False
    error: RequestError | None = None  # why the pass itself cancelled it


class ChunkPart(NamedTuple):
    """The rows of a chunk that are in one tile, or that pruning has left."""

    chunk: Chunk
    start: int
    stop: int
    row: int  # where position `start` is in the tensors that span the pass

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def narrow(self, start: int, stop: int) -> "ChunkPart":
        return ChunkPart(self.chunk, start, stop, self.row + start - self.start)


class Tile:
    """Rows that go through a layer's operations together. It has at most one part of each sequence."""

    def __init__(self, parts: list[ChunkPart]) -> None:
        self.parts = parts
        self.lengths = np.array([part.rows for part in parts], np.int32)
        self.rows = int(self.lengths.sum())
        self.inputs: dict[Input, NDArray[Any]] = {}
        self.one_row_each = self.rows == len(parts)

    @cached_property
    def starts(self) -> NDArray[np.int32]:
        return np.concatenate([[0], self.lengths.cumsum()], dtype=np.int32)

    @cached_property
    def owners(self) -> NDArray[np.int32]:
        return np.repeat(np.arange(len(self.parts), dtype=np.int32), self.lengths)

    @cached_property
    def positions(self) -> NDArray[np.int32]:
        if self.one_row_each:
            return np.array([part.start for part in self.parts], np.int32)
        return np.concatenate([np.arange(part.start, part.stop, dtype=np.int32) for part in self.parts])

    @cached_property
    def tokens(self) -> NDArray[np.int32]:
        if self.one_row_each:
            return np.array([part.chunk.tokens.item(part.start) for part in self.parts], np.int32)
        return np.concatenate([part.chunk.tokens[part.start : part.stop] for part in self.parts])

    @cached_property
    def has_image(self) -> bool:
        return bool(self.tokens.min() < 0)

    def of(self, tensor: Tensor) -> Tensor:
        """Its rows of a tensor that spans the pass, if it is a tile of a packed batch."""
        return tensor.slice(self.parts[0].row, self.parts[0].row + self.rows)


class NotYetKnownError(Exception):
    """An input needs more of a step than its positions."""


class ForeseenTile(Tile):
    """The decode step that will most likely follow one: the same sequences, one position on."""

    def __init__(self, last: Tile) -> None:
        self.lengths, self.rows, self.one_row_each = last.lengths, last.rows, last.one_row_each
        self.starts, self.owners, self.positions = last.starts, last.owners, last.positions + 1
        self.inputs = {}

    def __getattr__(self, name: str) -> Any:
        raise NotYetKnownError(name)


class Batch:
    def __init__(self, parts: list[ChunkPart], tile_rows: int = TILE_ROWS) -> None:
        self.parts, self._tile_rows = parts, tile_rows
        self.rows = sum(part.rows for part in parts)

    @classmethod
    def of(cls, chunks: Iterable[Chunk], tile_rows: int = TILE_ROWS) -> "Batch":
        return cls(_packed((chunk, chunk.start, chunk.stop) for chunk in chunks), tile_rows)

    @cached_property
    def tiles(self) -> list[Tile]:
        return [Tile(self.parts)] if 0 < self.rows <= self._tile_rows else self.cut(self._tile_rows)

    def cut(self, tile_rows: int) -> list[Tile]:
        tiles: list[list[ChunkPart]] = []
        room = 0
        for part in self.parts:
            start = part.start
            while start < part.stop:
                if not room:
                    tiles.append([])
                    room = tile_rows
                stop = min(part.stop, start + room)
                tiles[-1].append(part.narrow(start, stop))
                room, start = room - (stop - start), stop
        return [Tile(parts) for parts in tiles]

    def split(self, position_of: Callable[[Chunk], int]) -> tuple["Batch", "Batch"]:
        """The rows before a position of each sequence, and those from it on. Cancelled rows are left out."""
        before, after = [], []
        for part in self.parts:
            if not part.chunk.cancelled:
                cut = min(max(position_of(part.chunk), part.start), part.stop)
                before += [part.narrow(part.start, cut)] if cut > part.start else []
                after += [part.narrow(cut, part.stop)] if cut < part.stop else []
        return Batch(before, self._tile_rows), Batch(after, self._tile_rows)

    def with_logits(self) -> "Batch":
        return self.split(lambda chunk: chunk.first_logit)[1]

    def packed(self) -> "Batch":
        """The same rows, numbered without gaps."""
        return Batch(_packed(part[:3] for part in self.parts), self._tile_rows)


def _packed(ranges: Iterable[tuple[Chunk, int, int]]) -> list[ChunkPart]:
    parts, row = [], 0
    for chunk, start, stop in ranges:
        parts.append(ChunkPart(chunk, start, stop, row))
        row += stop - start
    return parts


def starts_of(tile: Tile) -> NDArray[np.int32]:
    return tile.starts


def owners_of(tile: Tile) -> NDArray[np.int32]:
    return tile.owners


def positions_of(tile: Tile) -> NDArray[np.int32]:
    return tile.positions
