"""The rows of one pass through a model: stretches of many sequences, packed together and cut into tiles."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haloq.api.wire.errors import RequestError
from haloq.native import Tensor
from haloq.worker.layers.image import Image
from haloq.worker.memory.pages import State

TILE_ROWS = 512

# What a layer needs to know of a tile's rows. Equal functions are taken to give equal values.
Input = Callable[["Tile"], NDArray[Any]]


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


@dataclass(frozen=True)
class Piece:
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
        self.page_addresses: NDArray[np.int64] | None = None  # the model keeps them here for all its layers

    @cached_property
    def starts(self) -> NDArray[np.int32]:
        return np.concatenate([[0], self.lengths.cumsum()], dtype=np.int32)

    @cached_property
    def owners(self) -> NDArray[np.int32]:
        return np.repeat(np.arange(len(self.pieces), dtype=np.int32), self.lengths)

    @cached_property
    def positions(self) -> NDArray[np.int32]:
        return np.concatenate([np.arange(piece.start, piece.stop, dtype=np.int32) for piece in self.pieces])

    @cached_property
    def tokens(self) -> NDArray[np.int32]:
        return np.concatenate([piece.segment.tokens[piece.start : piece.stop] for piece in self.pieces])

    @cached_property
    def has_image(self) -> bool:
        return bool(self.tokens.min() < 0)

    def of(self, tensor: Tensor) -> Tensor:
        """Its rows of a tensor that spans the pass, if it is a tile of a packed batch."""
        return tensor.slice(self.pieces[0].row, self.pieces[0].row + self.rows)


class Batch:
    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        self.rows = sum(piece.rows for piece in pieces)

    @classmethod
    def of(cls, segments: Iterable[Segment]) -> "Batch":
        return cls([Piece(segment, segment.start, segment.stop, 0) for segment in segments]).packed()

    @cached_property
    def tiles(self) -> list[Tile]:
        return self.cut(TILE_ROWS)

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
        return Batch(before), Batch(after)

    def with_logits(self) -> "Batch":
        return self.split(lambda segment: segment.first_logit)[1]

    def packed(self) -> "Batch":
        """The same rows, numbered without gaps."""
        pieces, row = [], 0
        for piece in self.pieces:
            pieces.append(Piece(piece.segment, piece.start, piece.stop, row))
            row += piece.rows
        return Batch(pieces)
