"""Attention over the positions that an indexer chooses.

Both forms run on the operation in which one entry is key and value for all of its heads.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from haloq.native import Tensor, Type
from haloq.worker.files.layouts.base import Role, TensorSpec
from haloq.worker.layers.attention import Attention
from haloq.worker.layers.indexers import GatedIndexer, MeanIndexer
from haloq.worker.layers.layer import Layer, Transform, specs
from haloq.worker.layers.state_map import Entries, Held
from haloq.worker.layers.step import Step

_ENTRY_MULTIPLE = 64  # what the kernels take
_NO_SINK = -1e30


@dataclass(frozen=True, kw_only=True)
class IndexedAttention(Attention):
    """Each key head has entries of its own: a key, then its value. A query has zeros against the value."""

    indexer: MeanIndexer

    def parts(self) -> tuple[Layer | None, ...]:
        return (self.indexer,)

    def state(self, packed: bool) -> Mapping[str, Held]:
        return {f"entries {head}": _entries(self.room, packed) for head in range(self.key_heads)}

    @property
    def room(self) -> int:
        return _room(2 * self.head_size)

    def store(self, step: Step, x: Tensor, keys: Tensor, values: Tensor) -> None:
        size, room, positions = self.head_size, self.room, step.positions()
        entries = self.turned(step, keys, "attn_k_norm", self.key_heads)
        step.backend.gather(entries.reshape(room).columns(size, 2 * size), values.reshape(size), None)
        for head in range(self.key_heads):
            own = entries.columns(head * room, (head + 1) * room)
            step.backend.store_entries(own, positions, step.pages(f"entries {head}"))
        self.indexer.remember(step, x)

    def attend(self, step: Step, x: Tensor, queries: Tensor) -> Tensor:
        chosen = self.indexer.positions_in(step, self.indexer.choose(step, x))
        names = [f"entries {head}" for head in range(self.key_heads)]
        heads = _attend(step, queries, self.room, self.scale, names, chosen)
        return step.cropped(heads, self.room, self.head_size, first=self.head_size)


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Transform):
    """Multi-head latent attention without rotary. The state holds latents, and queries are taken to them."""

    width: int
    heads: int
    query_rank: int
    rank: int
    key_size: int
    value_size: int
    indexer: GatedIndexer
    chooses: bool = True  # or else takes the selection of the last block that did

    def parts(self) -> tuple[Layer | None, ...]:
        return (self.indexer,) if self.chooses else ()

    def tensors(self) -> Iterator[TensorSpec]:
        yield from specs(
            {
                "attn_q_a": (self.width, self.query_rank),
                "attn_q_a_norm": (self.query_rank,),
                "attn_q_b": (self.query_rank, self.heads * self.key_size),
                "attn_kv_a_mqa": (self.width, self.rank),
                "attn_kv_a_norm": (self.rank,),
                "attn_k_b": (self.key_size, self.rank, self.heads),
                "attn_v_b": (self.rank, self.value_size, self.heads),
                "attn_output": (self.heads * self.value_size, self.width),
            }
        )
        if not self.chooses:
            yield from (replace(spec, role=Role.UNUSED) for spec in self.indexer.tensors())

    def state(self, packed: bool) -> Mapping[str, Held]:
        return {"latents": _entries(_room(self.rank), packed)}

    def __call__(self, step: Step, out: Tensor, x: Tensor) -> None:
        self.remember(step, x)
        latent, room = step.norm(step.project(x, "attn_q_a"), "attn_q_a_norm"), _room(self.rank)
        blocks = self.indexer.choose(step, x, latent) if self.chooses else step.selection
        assert blocks
        queries = step.padded(step.project(step.project(latent, "attn_q_b"), "attn_k_b"), self.rank, room)
        heads = _attend(
            step, queries, room, self.key_size**-0.5, ["latents"], self.indexer.positions_in(step, blocks)
        )
        values = step.project(step.cropped(heads, room, self.rank), "attn_v_b")
        step.backend.matmul(out, values, step.weights["attn_output"])

    def remember(self, step: Step, x: Tensor) -> None:
        latents = step.norm(step.project(x, "attn_kv_a_mqa"), "attn_kv_a_norm")
        entries = step.padded(latents, self.rank, _room(self.rank))
        step.backend.store_entries(entries, step.positions(), step.pages("latents"))
        if self.chooses:
            self.indexer.remember(step, x)


def _attend(step: Step, queries: Tensor, room: int, scale: float, names: list[str], chosen: Tensor) -> Tensor:
    """Equal shares of the heads attend to the entries of each name. There is no window and no sink."""
    step.backend.scale(queries, scale * math.sqrt(room))
    heads, share = step.take(queries.width), queries.width // len(names)
    sinks = step.filled(share // room, _NO_SINK).slice(0, 1)
    window = queries.columns(0, room), step.filled(2, 0, np.int32)
    for index, name in enumerate(names):
        out, own = (each.columns(index * share, (index + 1) * share) for each in (heads, queries))
        step.backend.sparse_attention(out, own, sinks, *window, step.pages(name), chosen, None)
    return heads


def _room(width: int) -> int:
    return -(-width // _ENTRY_MULTIPLE) * _ENTRY_MULTIPLE


def _entries(width: int, packed: bool) -> Entries:
    return Entries(width, Type.BF16 if packed else Type.F32)
