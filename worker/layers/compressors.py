"""Compressors: they make one entry, and maybe an index key, of each group of `ratio` positions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.native import Tensor, Type
from haloq.worker.layers.batch import Tile
from haloq.worker.layers.layer import Floats, Layer
from haloq.worker.layers.rotary import Rotary, Rotation
from haloq.worker.layers.state_map import Entries, Held, Ring
from haloq.worker.layers.step import Step, joined_rows

Ints = NDArray[np.int32]


class Rows(NamedTuple):
    """Of state. With exact arithmetic they are F32."""

    width: int
    packed_type: Type

    def type(self, packed: bool) -> Type:
        return self.packed_type if packed else Type.F32


@dataclass(frozen=True)
class Compressor(Layer, ABC):
    ratio: int
    rotary: Rotary
    entries: Rows
    keys: Rows | None

    def state(self, packed: bool) -> Mapping[str, Held]:
        held: dict[str, Held] = {}
        for name, rows in {"entries": self.entries, "keys": self.keys}.items():
            if rows:
                held[name] = Entries(rows.width, rows.type(packed), self.ratio)
                if group := self._unfinished(name, rows.width):
                    held[f"{name} group"] = group
        return held

    @abstractmethod
    def __call__(self, step: Step, x: Tensor) -> None:
        """Stores the groups that the rows complete."""

    @abstractmethod
    def _unfinished(self, name: str, width: int) -> Ring | None:
        """What is kept of a group until its end: values and gates, side by side."""

    def _rotation(self, step: Step) -> Rotation:
        angles = self.rotary if self.ratio == 1 else _GroupAngles(self.rotary, _groups(self.ratio))
        return Rotation(step.backend, step.input(angles, self.rotary.size))

    def _values_and_gates(self, step: Step, x: Tensor, prefix: str) -> Tensor:
        weights = step.weights[f"{prefix}_kv"], step.weights[f"{prefix}_gate"]
        both, half = step.take(2 * weights[0].rows), weights[0].rows
        step.backend.matmuls([both.columns(0, half), both.columns(half, 2 * half)], x, weights)
        return both

    def _pool(self, step: Step, name: str, both: Tensor, width: int) -> Tensor:
        """A row for each group."""
        ring, half = self._unfinished(name, width), both.width // 2
        assert ring
        joined = step.extend_recent(f"{name} group", ring, both)
        groups = step.input(_PooledRows(_groups(self.ratio), ring.rows), 2)
        pooled = step.take_like(groups, width)
        step.backend.pool(pooled, joined.columns(0, half), joined.columns(half, 2 * half), groups, self.ratio)
        return pooled

    def _store(self, step: Step, name: str, new: Tensor) -> None:
        pages = step.pages(name, _groups(self.ratio).owners)
        step.backend.store_entries(new, step.input(_groups(self.ratio).indices), pages)


@dataclass(frozen=True)
class JointCompressor(Compressor):
    """DeepSeek V4.1's. An index key is made from its entry."""

    def __call__(self, step: Step, x: Tensor) -> None:
        rotation = self._rotation(step)
        if self.ratio > 1:
            both = self._values_and_gates(step, x, "attn_compressor")
            pooled = self._pool(step, "entries", both, self.entries.width)
        else:
            pooled = step.project(x, "attn_compressor_kv")
        entries = step.norm(pooled, "attn_compressor_norm")
        keys = step.norm(step.project(entries, "indexer.attn_k"), "indexer.k_norm")
        self._store(step, "entries", rotation.apply(entries, entries.width))
        self._store(step, "keys", rotation.apply(keys, keys.width))

    def _unfinished(self, name: str, width: int) -> Ring | None:
        return Ring(self.ratio - 1, 2 * width) if name == "entries" and self.ratio > 1 else None


@dataclass(frozen=True)
class BiasedCompressor(Compressor):
    """DeepSeek V4's. A gate has a bias for its place in the group, and keys are pooled on their own."""

    overlaps: bool  # an entry also pools the group before its own

    def constants(self) -> Mapping[str, Floats]:
        return {"hadamard": _hadamard(self.keys.width)} if self.keys else {}

    def __call__(self, step: Step, x: Tensor) -> None:
        rotation = self._rotation(step)
        entries = self._compress(step, x, "entries", "attn_compressor", self.entries.width)
        self._store(step, "entries", rotation.apply(entries, entries.width))
        if self.keys:
            keys = self._compress(step, x, "keys", "indexer_compressor", self.keys.width)
            self._store(step, "keys", spread(step, rotation.apply(keys, keys.width)))

    def _compress(self, step: Step, x: Tensor, name: str, prefix: str, width: int) -> Tensor:
        phases = step.input(_groups(self.ratio).phases)
        both = self._values_and_gates(step, x, prefix)
        gates = both.columns(both.width // 2, both.width)
        with step.scope():
            step.backend.gather(bias := step.take(gates.width), step.weights[f"{prefix}_ape"], phases)
            step.backend.add(gates, bias, 1.0)
        return step.norm(self._pool(step, name, both, width), f"{prefix}_norm")

    def _unfinished(self, name: str, width: int) -> Ring | None:
        groups = 2 if self.overlaps else 1
        return Ring(groups * self.ratio - 1, groups * 2 * width)


def spread(step: Step, x: Tensor) -> Tensor:
    """Each value goes to all the channels. That is orthogonal, so it matters only where keys are rounded."""
    if not step.packed:
        return x
    step.backend.matmul(out := step.take_like(x, x.width), x, step.weights["hadamard"])
    return out


def _hadamard(size: int) -> Floats:
    index = np.arange(size)
    signs = 1 - 2 * (np.bitwise_count(index[:, None] & index) % 2).astype(np.float32)
    return np.asarray(signs / np.float32(size**0.5))


@dataclass(frozen=True)
class _Groups:
    """Its methods are inputs. In a decode step every row has a group, complete or not: no shape changes."""

    ratio: int

    def rows(self, tile: Tile) -> NDArray[np.bool_] | slice:
        """Those at which a group ends."""
        return slice(None) if tile.one_row_each else self._complete(tile)

    def owners(self, tile: Tile) -> Ints:
        return tile.owners[self.rows(tile)]

    def indices(self, tile: Tile) -> Ints:
        return np.where(self._complete(tile), tile.positions // self.ratio, -1)[self.rows(tile)]

    def phases(self, tile: Tile) -> Ints:
        return tile.positions % self.ratio

    def _complete(self, tile: Tile) -> NDArray[np.bool_]:
        complete: NDArray[np.bool_] = (tile.positions + 1) % self.ratio == 0
        return complete


@cache
def _groups(ratio: int) -> _Groups:
    """Methods are equal inputs only if their object is the same."""
    return _Groups(ratio)


@dataclass(frozen=True)
class _GroupAngles:
    """A group has the position of its first token."""

    rotary: Rotary
    groups: _Groups

    def __call__(self, tile: Tile) -> Floats:
        return self.rotary.at(tile.positions[self.groups.rows(tile)] + 1 - self.groups.ratio)


@dataclass(frozen=True)
class _PooledRows:
    """The first row of each group, and of the one before it."""

    groups: _Groups
    kept: int

    def __call__(self, tile: Tile) -> Ints:
        indices, ratio = self.groups.indices(tile), self.groups.ratio
        firsts = joined_rows(tile, self.kept)[self.groups.rows(tile)] + 1 - ratio
        return np.stack(
            [np.where(indices < 0, -1, firsts), np.where(indices < 1, -1, firsts - ratio)], axis=1
        )
