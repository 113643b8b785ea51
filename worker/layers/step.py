"""All that a layer works with: the rows of one tile, and the weights and state of one block."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend, Pages, Tensor, Type
from haloq.worker.layers.batch import ByPosition, Input, Tile, positions_of
from haloq.worker.layers.ngram_tables import NgramTable
from haloq.worker.layers.state_map import Ring


class Step(ABC):
    """There are two kinds: one computes, and one only measures the scratch that is taken."""

    backend: Backend
    weights: Mapping[str, Tensor]
    epsilon: float  # of norms
    packed: bool  # whether state is rounded, or else F32
    selection: Tensor | None = None  # the last indexer's, if later blocks use it too
    candidates: Tensor | None = None  # the blocks of entries that later indexers choose from

    @abstractmethod
    def take(self, width: int, type: Type = Type.F32, more: int = 0) -> Tensor:
        """Scratch, with a row for each of the tile's, and `more` for each of its sequences."""

    @abstractmethod
    def take_like(self, x: Tensor, width: int, type: Type = Type.F32) -> Tensor:
        """Scratch, with a row for each of x's."""

    @abstractmethod
    def scope(self) -> AbstractContextManager[None]:
        """Gives back the scratch that is taken within it."""

    @abstractmethod
    def input(self, function: Input, width: int = 1) -> Tensor:
        """The only way from the host to the back end. `function` gives `width` values of 4 bytes a row."""

    @abstractmethod
    def pages(self, name: str, owners: Input | None = None) -> Pages:
        """State that a layer of this block has declared. `owners` are for rows other than the tile's."""

    @abstractmethod
    def first_entry(self, name: str) -> int:
        """Where the block's own `Matrices` begin in those pages."""

    @abstractmethod
    def project_all(self, x: Tensor, *names: str) -> list[Tensor]:
        """Up to four products of one x."""

    @abstractmethod
    def route(self, logits: Tensor, biases: Tensor | None, image_biases: Tensor | None = None) -> None:
        """Chooses the rows' experts. They run once every tile of the pass has chosen."""

    @abstractmethod
    def route_to(self, experts: Tensor, logits: Tensor) -> None:
        """The same, where the experts are given."""

    @abstractmethod
    def ngram_rows(self, table: NgramTable) -> Tensor:
        """Each token's rows of the n-gram table, side by side."""

    @abstractmethod
    def oversee(self, blocks: Tensor) -> None:
        """Shows an indexer's choices to the model's overseer."""

    def positions(self) -> Tensor:
        return self.input(positions_of)

    def project(self, x: Tensor, name: str) -> Tensor:
        self.backend.matmul(out := self.take_like(x, self.weights[name].rows), x, self.weights[name])
        return out

    def norm(self, x: Tensor, name: str) -> Tensor:
        """In place."""
        self.backend.rms_norm(x, x, self.weights[name], self.epsilon)
        return x

    def norm_heads(
        self, out: Tensor, x: Tensor, name: str, heads: int, angles: Tensor | None = None
    ) -> Tensor:
        """The heads share the weight, and may have room after them in `out` and `x`."""
        weight = self.weights[name]
        self.backend.norm_heads(out, x, weight, angles, heads, weight.width, self.epsilon)
        return out

    def norm_streams(self, out: Tensor, streams: Tensor, name: str, count: int) -> Tensor:
        """Each stream has its own part of the weight."""
        self.backend.norm_heads(
            out, streams, self.weights[name], None, count, out.width // count, self.epsilon
        )
        return out

    def zeros(self, width: int) -> Tensor:
        self.backend.zero(out := self.take(width))
        return out

    def filled(self, width: int, value: float, dtype: type = np.float32) -> Tensor:
        return self.input(_Filled(width, value, dtype), width)

    def padded(self, x: Tensor, size: int, room: int) -> Tensor:
        """Every `size` values become `room`, with zeros after them."""
        if room == size:
            return x
        out = self.zeros(x.width // size * room)
        self.backend.gather(out.reshape(room).columns(0, size), x.reshape(size), None)
        return out

    def cropped(self, x: Tensor, room: int, size: int, first: int = 0) -> Tensor:
        """Of every `room` values, `size` from the `first` on."""
        if room == size:
            return x
        out = self.take(x.width // room * size)
        self.backend.gather(out.reshape(size), x.reshape(room).columns(first, first + size), None)
        return out

    def keep_recent(self, name: str, x: Tensor, rows: int) -> None:
        """Brings a `Ring` of so many rows up to date, once all that looks back has run."""
        self.backend.store_entries(x, self.input(_RingSlots(rows)), self.pages(name))

    def extend_recent(self, name: str, ring: Ring, x: Tensor) -> Tensor:
        """Each sequence's rows of a `Ring`, and then its new ones. The ring keeps the last of them."""
        joined, pages = self.take(ring.width, ring.type, ring.rows), self.pages(name)
        self.backend.extend_recent(joined, x, self.positions(), pages)
        return joined


def joined_rows(tile: Tile, kept: int) -> NDArray[np.int32]:
    """Where the tile's rows are in what `Step.extend_recent` returns."""
    return np.arange(tile.rows, dtype=np.int32) + (tile.owners + 1) * kept


@dataclass(frozen=True)
class _Filled(ByPosition):
    width: int
    value: float
    dtype: type

    def at(self, positions: NDArray[np.int32]) -> NDArray[np.generic]:
        return np.full((len(positions), self.width), self.value, self.dtype)


@dataclass(frozen=True)
class _RingSlots:
    rows: int

    def __call__(self, tile: Tile) -> NDArray[np.int32]:
        rows_after = tile.starts[tile.owners + 1] - 1 - np.arange(tile.rows)
        return np.where(rows_after < self.rows, tile.positions % self.rows, np.int32(-1))


@dataclass(frozen=True)
class Seen(ByPosition):
    """How many whole blocks of `ratio` positions each row sees."""

    ratio: int = 1

    def at(self, positions: NDArray[np.int32]) -> NDArray[np.int32]:
        return (positions + 1) // self.ratio
