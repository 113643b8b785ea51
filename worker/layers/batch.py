"""The rows of one pass through a model: stretches of many sequences, packed together and cut into tiles."""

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
# Fewer rows leave most of a large card idle in a product with a small matrix.
_CARD_TILE_ROWS = 4096

# What a layer needs to know of a tile's rows. Equal functions are taken to give equal values.
Input = Callable[["Tile"], NDArray[Any]]


def tile_rows_for(discrete: bool) -> int:
    return _CARD_TILE_ROWS if discrete else TILE_ROWS


class ByPosition(ABC):
    """An `Input` that depends on the rows' positions alone."""

    @abstractmethod
    def at(self, positions: NDArray[np.int32]) -> NDArray[Any]: ...

    def __call__(self, tile: "Tile") -> NDArray[Any]:
        return self.at(tile.positions)


@dataclass(eq=False)
class Segment:
    """Positions `start` to `stop` of a sequence, whose state holds all before and has pages for these."""

    state: State
    tokens: NDArray[np.int32]  # from position 0 on; negative at the positions of images
    start: int
    stop: int
    first_needed: int  # from this position on, rows must pass every layer. It may lie in a later segment
    first_logit: int  # from this position on, logits are wanted
    images: tuple[Image, ...] = ()
    cancelled: bool = False
    error: RequestError | None = None  # why the pass itself cancelled it


class Piece(NamedTuple):
    segment: Segment
    start: int
    stop: int
    row: int  # where position `start` is in the tensors that span the pass

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def part(self, start: int, stop: int) -> "Piece":
        return Piece(self.segment, start, stop, self.row + start - self.start)


class Tile:
    """Rows that go through a layer's operations together. It has at most one piece of each sequence."""

    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        self.lengths = np.array([piece.rows for piece in pieces], np.int32)
        self.rows = int(self.lengths.sum())
        self.inputs: dict[Input, NDArray[Any]] = {}
        self.one_row_each = self.rows == len(pieces)

    @cached_property
    def starts(self) -> NDArray[np.int32]:
        return np.concatenate([[0], self.lengths.cumsum()], dtype=np.int32)

    @cached_property
    def owners(self) -> NDArray[np.int32]:
        return np.repeat(np.arange(len(self.pieces), dtype=np.int32), self.lengths)

    @cached_property
    def positions(self) -> NDArray[np.int32]:
        if self.one_row_each:
            return np.array([piece.start for piece in self.pieces], np.int32)
        return np.concatenate([np.arange(piece.start, piece.stop, dtype=np.int32) for piece in self.pieces])

    @cached_property
    def tokens(self) -> NDArray[np.int32]:
        if self.one_row_each:
            return np.array([piece.segment.tokens.item(piece.start) for piece in self.pieces], np.int32)
        return np.concatenate([piece.segment.tokens[piece.start : piece.stop] for piece in self.pieces])

    @cached_property
    def has_image(self) -> bool:
        return bool(self.tokens.min() < 0)

    def of(self, tensor: Tensor) -> Tensor:
        """Its rows of a tensor that spans the pass, if it is a tile of a packed batch."""
        return tensor.slice(self.pieces[0].row, self.pieces[0].row + self.rows)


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
    def __init__(self, pieces: list[Piece], tile_rows: int = TILE_ROWS) -> None:
        self.pieces, self._tile_rows = pieces, tile_rows
        self.rows = sum(piece.rows for piece in pieces)

    @classmethod
    def of(cls, segments: Iterable[Segment], tile_rows: int = TILE_ROWS) -> "Batch":
        return cls(_packed((segment, segment.start, segment.stop) for segment in segments), tile_rows)

    @cached_property
    def tiles(self) -> list[Tile]:
        return [Tile(self.pieces)] if 0 < self.rows <= self._tile_rows else self.cut(self._tile_rows)

    def cut(self, tile_rows: int) -> list[Tile]:
        tiles: list[list[Piece]] = []
        room = 0
        for piece in self.pieces:
            start = piece.start
            while start < piece.stop:
                if not room:
                    tiles.append([])
                    room = tile_rows
                stop = min(piece.stop, start + room)
                tiles[-1].append(piece.part(start, stop))
                room, start = room - (stop - start), stop
        return [Tile(pieces) for pieces in tiles]

    def split(self, position_of: Callable[[Segment], int]) -> tuple["Batch", "Batch"]:
        """The rows before a position of each sequence, and those from it on. Cancelled rows are left out."""
        before, after = [], []
        for piece in self.pieces:
            if not piece.segment.cancelled:
                cut = min(max(position_of(piece.segment), piece.start), piece.stop)
                before += [piece.part(piece.start, cut)] if cut > piece.start else []
                after += [piece.part(cut, piece.stop)] if cut < piece.stop else []
        return Batch(before, self._tile_rows), Batch(after, self._tile_rows)

    def with_logits(self) -> "Batch":
        return self.split(lambda segment: segment.first_logit)[1]

    def packed(self) -> "Batch":
        """The same rows, numbered without gaps."""
        return Batch(_packed(piece[:3] for piece in self.pieces), self._tile_rows)


def _packed(stretches: Iterable[tuple[Segment, int, int]]) -> list[Piece]:
    pieces, row = [], 0
    for segment, start, stop in stretches:
        pieces.append(Piece(segment, start, stop, row))
        row += stop - start
    return pieces


def starts_of(tile: Tile) -> NDArray[np.int32]:
    return tile.starts


def owners_of(tile: Tile) -> NDArray[np.int32]:
    return tile.owners


def positions_of(tile: Tile) -> NDArray[np.int32]:
    return tile.positions
