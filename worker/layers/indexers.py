"""Indexers: they keep one key for each block of positions, and choose the blocks that a row attends to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from haloq.native import Candidates, Tensor, Type
from haloq.worker.files.layouts.base import Role, TensorSpec
from haloq.worker.layers.batch import ByPosition
from haloq.worker.layers.layer import Floats, Layer, specs
from haloq.worker.layers.rotary import Rotary
from haloq.worker.layers.state_map import Entries, Held, Ring
from haloq.worker.layers.step import Seen, Step

_LARGEST_RATIO = 256


@dataclass(frozen=True, kw_only=True)
class Indexer(Layer, ABC):
    width: int
    heads: int
    head_size: int
    ratio: int  # positions in a block
    budget: int  # positions in all the chosen blocks
    with_tail: bool = True  # a row also attends to its own unfinished block

    def state(self, packed: bool) -> Mapping[str, Held]:
        return {
            "index_keys": Entries(self.head_size, Type.F32, self.ratio),
            "index_block": Ring(self.ratio, self.pooled_width),
        }

    def faults(self) -> Iterator[str]:
        if not 1 <= self.ratio <= _LARGEST_RATIO or self.budget % self.ratio:
            yield (
                f"the indexer's blocks of {self.ratio} must divide its {self.budget} positions, "
                f"and be at most {_LARGEST_RATIO} long"
            )

    @property
    def blocks(self) -> int:
        return self.budget // self.ratio

    @property
    def pooled_width(self) -> int:
        """Of the rows from which a block's key is made."""
        return self.head_size

    @abstractmethod
    def remember(self, step: Step, x: Tensor) -> None:
        """Stores the key of each block that the rows complete."""

    def _pooled(self, step: Step, rows: Tensor, biases: Tensor | None) -> Tensor:
        keys = step.take(self.head_size)
        step.backend.pool_recent(keys, rows, biases, step.positions(), step.pages("index_block"), self.ratio)
        step.keep_recent("index_block", rows, self.ratio)
        return keys

    def _store(self, step: Step, keys: Tensor) -> None:
        step.backend.store_entries(keys, step.input(_Completed(self.ratio)), step.pages("index_keys"))

    def _choose(self, step: Step, queries: Tensor, head_weights: Tensor) -> Tensor:
        """A constant factor of the scores changes no rank, and is left out."""
        blocks, seen = step.selection or step.take(self.blocks, Type.I32), step.input(Seen(self.ratio))
        operands = queries.reshape(self.head_size), head_weights, seen, step.pages("index_keys")
        step.backend.select(blocks, *operands, Candidates.NONE, None, 0)
        step.oversee(blocks)
        return blocks

    def positions_in(self, step: Step, blocks: Tensor) -> Tensor:
        positions = step.take(self.budget + (self.ratio - 1) * self.with_tail, Type.I32)
        step.backend.expand_blocks(positions, blocks, step.positions(), self.ratio)
        return positions


@dataclass(frozen=True, kw_only=True)
class MeanIndexer(Indexer):
    """A block's key is the mean of its positions', normed, and turned as the first. Heads count alike."""

    rotary: Rotary

    def tensors(self) -> Iterator[TensorSpec]:
        yield from specs(
            {
                "indexer.q_proj": (self.width, self.heads * self.head_size),
                "indexer.k_proj": (self.width, self.head_size),
                "indexer.q_norm": (self.head_size,),
                "indexer.k_norm": (self.head_size,),
            }
        )

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.rotary.size > self.head_size:
            yield f"the rotary size {self.rotary.size} is above the indexer's head size {self.head_size}"

    def remember(self, step: Step, x: Tensor) -> None:
        keys = self._pooled(step, step.project(x, "indexer.k_proj"), None)
        self._store(step, step.norm_heads(keys, keys, "indexer.k_norm", 1, self._of_blocks.angles(step)))

    def choose(self, step: Step, x: Tensor) -> Tensor:
        queries = step.project(x, "indexer.q_proj")
        step.norm_heads(queries, queries, "indexer.q_norm", self.heads, self.rotary.angles(step))
        return self._choose(step, queries, step.filled(self.heads, 1))

    @cached_property
    def _of_blocks(self) -> Rotary:
        return replace(self.rotary, lag=self.ratio - 1)


@dataclass(frozen=True, kw_only=True)
class GatedIndexer(Indexer):
    """A block's key is a gated mean of its positions'. Queries come from attention's own latent."""

    query_rank: int
    epsilon: float  # of the keys' layer norm

    def tensors(self) -> Iterator[TensorSpec]:
        yield from specs(
            {
                "indexer.attn_q_b": (self.query_rank, self.heads * self.head_size),
                "indexer.attn_k": (self.width, self.head_size),
                "indexer.k_norm": (self.head_size,),
                "indexer.k_norm.bias": (self.head_size,),
                "indexer.proj": (self.width, self.heads),
                "indexer_compressor_gate": (self.width, self.head_size),
            }
        )
        yield TensorSpec("indexer_compressor_ape", (self.head_size, self.ratio), Role.DERIVED)

    def derive(self, read: Callable[[str], Floats]) -> Mapping[str, Floats]:
        return {"index_biases": read("indexer_compressor_ape")}

    @property
    def pooled_width(self) -> int:
        return 2 * self.head_size

    def remember(self, step: Step, x: Tensor) -> None:
        backend, w, rows = step.backend, step.weights, step.take(self.pooled_width)
        keys, gates = rows.columns(0, self.head_size), rows.columns(self.head_size, rows.width)
        backend.matmuls([keys, gates], x, [w["indexer.attn_k"], w["indexer_compressor_gate"]])
        backend.layer_norm(keys, keys, w["indexer.k_norm"], w["indexer.k_norm.bias"], self.epsilon)
        self._store(step, self._pooled(step, rows, w["index_biases"]))

    def choose(self, step: Step, x: Tensor, latent: Tensor) -> Tensor:
        return self._choose(step, step.project(latent, "indexer.attn_q_b"), step.project(x, "indexer.proj"))


@dataclass(frozen=True)
class _Completed(ByPosition):
    """The block that each row completes, or -1."""

    ratio: int

    def at(self, positions: NDArray[np.int32]) -> NDArray[np.int32]:
        return np.where((positions + 1) % self.ratio, np.int32(-1), positions // self.ratio)
