"""DeepSeek V4 Flash, as it differs from V4.1. Every layer writes its own entries, and there is no Engram."""

import numpy as np
from numpy.typing import NDArray

from haloq.native import Pages, Tensor
from haloq.worker.errors import ModelError
from haloq.worker.files.layouts import DeepseekLayout
from haloq.worker.files.layouts.deepseek import STREAMS
from haloq.worker.layers.batch import Input, Tile
from haloq.worker.layers.mixture import Routing
from haloq.worker.layers.model import Resources
from haloq.worker.models.deepseek.groups import groups_of
from haloq.worker.models.deepseek.rotary import Rotation
from haloq.worker.models.deepseek.v41 import DeepseekV41, Tokens, Weights


class DeepseekV4(DeepseekV41):
    def __init__(self, layout: DeepseekLayout, resources: Resources) -> None:
        super().__init__(layout, resources)
        self._experts_by_token = [self._read_hash_table(layer) for layer in range(layout.hash_layers)]
        # It is orthogonal, so it matters only where keys are rounded.
        self._hadamard = self.constant(_hadamard(layout.index_head_size)) if resources.packed_state else None

    def begin_step(self, x: Tensor, own: Tokens, w: Weights, step: str) -> None:
        """The streams are read with the step's own weights."""
        self.weigh(own.step_weights, own.streams, w, f"hc_{step}")
        self.read(x, own.streams, own.step_weights, w[f"{step}_norm"])

    def logits(self, *residual: Tensor) -> Tensor:
        streams = residual[0]
        self.weigh(read := self.scratch.take(streams.rows, STREAMS), streams, self.weights, "output_hc")
        return super().logits(streams, read)

    def queries(self, w: Weights, latent: Tensor) -> Tensor:
        """Each head is normalised."""
        queries = super().queries(w, latent)
        self.norm(queries.reshape(self.layout.head_size), None)
        return queries

    def write_global(self, layer: int, tile: Tile, x: Tensor) -> None:
        """Index keys have a compressor of their own."""
        rotation = self.rotary.of_groups(layer, tile)
        entries = self._compress("entries", "attn_compressor", layer, tile, x)
        self.kv_cache.append("entries", layer, tile, rotation.apply(entries, entries.width))
        if layer in self.layout.index_sources:
            keys = self._compress("keys", "indexer_compressor", layer, tile, x)
            self.kv_cache.append("keys", layer, tile, self._spread(rotation.apply(keys, keys.width)))

    def index_queries(self, w: Weights, latent: Tensor, rotation: Rotation) -> Tensor:
        return self._spread(super().index_queries(w, latent, rotation))

    def attended_entries(
        self, layer: int, tile: Tile, own: Tokens
    ) -> tuple[Pages, Tensor | None, Tensor | None]:
        """A layer without an indexer attends to all that it sees."""
        if layer in self.layout.index_sources:
            return super().attended_entries(layer, tile, own)
        return self.kv_cache.pages("entries", layer, tile), None, self.kv_cache.visible(layer, tile)

    def choose_experts(self, routing: Routing, layer: int, tile: Tile, logits: Tensor) -> None:
        """The first layers take theirs from a table, by token."""
        if layer >= self.layout.hash_layers:
            return super().choose_experts(routing, layer, tile, logits)
        self.backend.copy([(tile.of(routing.ids), self.input(tile, self._experts_by_token[layer]))])
        return self.mixture.route(routing, layer, tile, logits, choose=False)

    def _compress(self, name: str, weights: str, layer: int, tile: Tile, x: Tensor) -> Tensor:
        """A gate has a bias for its place in the group."""
        w, phases = self.blocks[layer], self.input(tile, groups_of(self.layout.ratios[layer]).phases)
        both = self.values_and_gates(x, w, weights)
        gates = both.columns(both.width // 2, both.width)
        with self.scratch.scope():
            bias = self.scratch.take(tile.rows, gates.width)
            self.backend.gather(bias, w[f"{weights}_ape"], phases)
            self.backend.add(gates, bias, 1.0)
        norm = w[f"{weights}_norm"]
        return self.norm(self.kv_cache.pool(name, layer, tile, both, norm.width), norm)

    def _spread(self, x: Tensor) -> Tensor:
        """Each value goes to all the channels before it is rounded."""
        return self.project(x, self._hadamard) if self._hadamard else x

    def _read_hash_table(self, layer: int) -> Input:
        table = np.sort(self.backend.download(self.blocks[layer]["ffn_gate_tid2eid"]), axis=1)
        if table.min() < 0 or table.max() >= self.layout.expert_count:
            raise ModelError(
                f"the tensor blk.{layer}.ffn_gate_tid2eid names an expert that the model does not have"
            )
        return lambda tile: table[tile.tokens]


def _hadamard(size: int) -> NDArray[np.float32]:
    index = np.arange(size)
    signs = 1 - 2 * (np.bitwise_count(index[:, None] & index) % 2).astype(np.float32)
    return np.asarray(signs / np.float32(size**0.5))
