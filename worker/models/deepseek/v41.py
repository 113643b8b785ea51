"""The forward pass of DeepSeek V4.1 Flash.

Each token carries four residual streams. A layer is an attention step and an experts step, and each step
reads a mix of the streams and writes back to all of them. Attention sees a window of recent positions, and
those global entries that an indexer selects. A few layers write the entries and make the selections for all
the others.
"""

from typing import NamedTuple

import numpy as np

from haloq.native import Candidates, Pages, Scoring, Tensor, Type
from haloq.worker.files.layouts import DeepseekLayout
from haloq.worker.files.layouts.deepseek import STREAMS
from haloq.worker.layers.batch import Batch, Tile
from haloq.worker.layers.mixture import Mixture, Routing
from haloq.worker.layers.model import Model, Resources
from haloq.worker.layers.passes import Pass
from haloq.worker.models.deepseek import needs
from haloq.worker.models.deepseek.engram import EngramTables, engram_host_bytes
from haloq.worker.models.deepseek.kv_cache import KvCache
from haloq.worker.models.deepseek.rotary import Rotation, Rotations

Weights = dict[str, Tensor]


class Tokens(NamedTuple):
    """What each token takes from layer to layer."""

    streams: Tensor
    step_weights: Tensor  # of its last step: to read each stream, to write each, and to mix them
    selected: Tensor
    candidates: Tensor | None  # only where the context is long enough for a block to be left out

    def of(self, tile: Tile) -> "Tokens":
        streams, step_weights, selected = map(tile.of, self[:3])
        return Tokens(streams, step_weights, selected, self.candidates and tile.of(self.candidates))


class DeepseekV41(Model[DeepseekLayout]):
    shape_of_state = staticmethod(needs.shape_of_state)
    scratch_bytes = staticmethod(needs.scratch_bytes)
    host_bytes = staticmethod(engram_host_bytes)
    replayable = True

    def __init__(self, layout: DeepseekLayout, resources: Resources) -> None:
        super().__init__(layout, resources)
        assert resources.experts
        self.mixture = Mixture(self, resources.experts, Scoring.SQRT_SOFTPLUS, layout.routed_scale)
        self.kv_cache = KvCache(self, resources.packed_state)
        self.rotary = Rotations(self)
        self.tables = EngramTables(self, resources.counters)
        self._rounds_heads = layout.is_1017 and resources.packed_state
        self._first_stream_only = self.constant(np.eye(1, needs.STEP_WEIGHTS, dtype=np.float32))
        # After the last global entries are written, a position reaches later ones only through the windows.
        self._first_pruned = layout.layers if layout.candidate_layer is None else layout.candidate_layer
        self.pruning_reach = (layout.layers - self._first_pruned) * layout.window

    # ---- Top level

    def run_layers(self, run: Pass) -> list[Tensor]:
        tokens = self.start(run)
        with self.tables.reading(run.batch):
            for layer in run.layers(self.layout.layers):
                self.prune(run, layer, tokens)
                if run.batch.rows:
                    with self.scratch.scope():
                        self.layer(run, layer, tokens)
        return [tokens.streams, tokens.step_weights]

    def start(self, run: Pass) -> Tokens:
        """Every stream starts as the token's embedding, and the first step reads only the first."""
        layout, length = self.layout, max(part.stop for part in run.batch.parts)
        candidates = run.carry(layout.candidate_blocks, Type.I32) if self._has_candidates(length) else None
        streams, step_weights = run.carry(STREAMS * layout.width), run.carry(needs.STEP_WEIGHTS)
        self.embed(streams, run)
        self.backend.zero(step_weights)
        self.backend.add(step_weights, self._first_stream_only, 1.0)
        return Tokens(streams, step_weights, run.carry(layout.index_top_k, Type.I32), candidates)

    def step_shape(self, tile: Tile) -> bool:
        return self._has_candidates(int(tile.positions.max()) + 1)

    def _has_candidates(self, length: int) -> bool:
        layout, blocks = self.layout, self.layout.candidate_blocks * self.layout.candidate_block_size
        return layout.candidate_layer is not None and length // layout.ratios[layout.candidate_layer] > blocks

    def layer(self, run: Pass, layer: int, tokens: Tokens) -> None:
        """All goes tile by tile but the routed experts, which take the rows of the whole pass at once."""
        w, rows, width = self.blocks[layer], run.batch.rows, self.layout.width
        all_x, all_y = self.scratch.take(rows, width), self.scratch.take(rows, width)
        routing = self.mixture.new_routing(rows)
        self.mixture.read_ahead(run, layer, rows)
        for tile in run.tiles():
            own, x, y = tokens.of(tile), tile.of(all_x), tile.of(all_y)
            self.engram(layer, tile, own)
            self.begin_step(x, own, w, "attn")
            with self.scratch.scope():
                self.attention(y, layer, tile, x, own)
            self.end_step(own, y)
            self.begin_step(x, own, w, "ffn")
            logits, gate, up = self.project_all(x, w["ffn_gate_inp"], w["ffn_gate_shexp"], w["ffn_up_shexp"])
            self.choose_experts(routing, layer, tile, logits)
            self.shared_expert(y, layer, gate, up)
        if run.is_sweep:
            self.mixture.read_ahead(run, layer + 1, self._split(layer + 1, run.batch)[1].rows)
        self.mixture.add(all_y, run, layer, all_x, routing, self.layout.swiglu_limits[layer])
        for tile in run.batch.tiles:
            self.end_step(tokens.of(tile), tile.of(all_y))

    def logits(self, *residual: Tensor) -> Tensor:
        streams, step_weights = residual
        x = self.scratch.take(streams.rows, self.layout.width)
        self.read(x, streams, step_weights, self.weights["output_norm"])
        return self.project(x, self.weights["output"])

    # ---- One step (hyper-connection)

    def begin_step(self, x: Tensor, own: Tokens, w: Weights, step: str) -> None:
        """The streams are read with the weights of the step before."""
        self.read(x, own.streams, own.step_weights, w[f"{step}_norm"])
        self.weigh(own.step_weights, own.streams, w, f"hc_{step}")

    def end_step(self, own: Tokens, y: Tensor) -> None:
        self.backend.write_streams(own.streams, y, own.step_weights)

    def read(self, x: Tensor, streams: Tensor, step_weights: Tensor, norm: Tensor) -> None:
        read = step_weights.columns(0, STREAMS)
        self.backend.read_streams(x, streams, read, norm, self.layout.norm_epsilon)

    def weigh(self, out: Tensor, streams: Tensor, w: Weights, name: str) -> None:
        layout, learned = self.layout, (w[f"{name}_fn"], w[f"{name}_base"], w[f"{name}_scale"])
        epsilons = layout.norm_epsilon, layout.stream_epsilon
        self.backend.stream_weights(out, streams, *learned, layout.sinkhorn_rounds, *epsilons)

    # ---- Attention

    def attention(self, out: Tensor, layer: int, tile: Tile, x: Tensor, own: Tokens) -> None:
        w, head_size, rotation = self.blocks[layer], self.layout.head_size, self.rotary.of(layer, tile)
        entry, latent = self.project_all(x, w["attn_kv"], w["attn_q_a"])
        window = self.remember(layer, tile, x, entry, rotation)
        self.norm(latent, w["attn_q_a_norm"])
        if layer in self.layout.index_sources:
            with self.scratch.scope():
                self.select(own, layer, tile, x, latent, rotation)
        entries = self.attended_entries(layer, tile, own) if self.layout.ratios[layer] else (None, None, None)
        queries = rotation.apply(self.queries(w, latent), head_size)
        heads = self.scratch.take(tile.rows, queries.width)
        self.backend.sparse_attention(heads, queries, w["attn_sinks"], *window, *entries)
        rotation.undo(heads, head_size)
        if self._rounds_heads:  # the queries are spent, and lend their room
            each = heads.reshape(head_size)
            self.backend.pack(rounded := queries.view(Type.E4M3_32, each.rows, head_size), each)
            self.backend.gather(each, rounded, None)
        # The first product takes the heads group by group.
        self.backend.matmul(out, self.project(heads, w["attn_output_a"]), w["attn_output_b"])

    def queries(self, w: Weights, latent: Tensor) -> Tensor:
        return self.project(latent, w["attn_q_b"])

    def remember(
        self, layer: int, tile: Tile, x: Tensor, entry: Tensor, rotation: Rotation
    ) -> tuple[Tensor, Tensor]:
        """Writes all that later positions see of these. Returns window entries, and each row's range."""
        w = self.blocks[layer]
        if layer in self.layout.kv_sources:
            with self.scratch.scope():
                self.write_global(layer, tile, x)
        self.norm(entry, w["attn_kv_a_norm"])
        return self.kv_cache.extend_window(layer, tile, rotation.apply(entry, entry.width))

    # ---- Global entries and their selection

    def write_global(self, layer: int, tile: Tile, x: Tensor) -> None:
        """An entry and an index key for each group of positions that the tile completes."""
        w, rotation = self.blocks[layer], self.rotary.of_groups(layer, tile)
        if self.layout.ratios[layer] > 1:
            both = self.values_and_gates(x, w, "attn_compressor")
            pooled = self.kv_cache.pool("entries", layer, tile, both, both.width // 2)
        else:
            pooled = self.project(x, w["attn_compressor_kv"])
        entries = self.norm(pooled, w["attn_compressor_norm"])
        keys = self.norm(self.project(entries, w["indexer.attn_k"]), w["indexer.k_norm"])
        self.kv_cache.append("entries", layer, tile, rotation.apply(entries, entries.width))
        self.kv_cache.append("keys", layer, tile, rotation.apply(keys, keys.width))

    def values_and_gates(self, x: Tensor, w: Weights, compressor: str) -> Tensor:
        """Side by side."""
        weights = w[f"{compressor}_kv"], w[f"{compressor}_gate"]
        both, half = self.scratch.take(x.rows, 2 * weights[0].rows), weights[0].rows
        self.backend.matmuls([both.columns(0, half), both.columns(half, 2 * half)], x, weights)
        return both

    def select(
        self, own: Tokens, layer: int, tile: Tile, x: Tensor, latent: Tensor, rotation: Rotation
    ) -> None:
        layout, w = self.layout, self.blocks[layer]
        candidates = Candidates.NONE
        if own.candidates and layout.candidate_layer is not None and layer >= layout.candidate_layer:
            candidates = Candidates.CHOOSE if layer == layout.candidate_layer else Candidates.RESTRICT
        self.backend.select(
            own.selected,
            self.kv_cache.rounded("keys", layer, self.index_queries(w, latent, rotation)),
            self.project(x, w["indexer.proj"]),  # its constant factor changes no rank
            self.kv_cache.visible(layer, tile),
            self.kv_cache.pages("keys", layer, tile),
            candidates,
            own.candidates,
            layout.candidate_block_size,
        )
        self.oversee("entries", layer, tile, own.selected)

    def index_queries(self, w: Weights, latent: Tensor, rotation: Rotation) -> Tensor:
        """A row for each head."""
        size = self.layout.index_head_size
        return rotation.apply(self.project(latent, w["indexer.attn_q_b"]), size).reshape(size)

    def attended_entries(
        self, layer: int, tile: Tile, own: Tokens
    ) -> tuple[Pages, Tensor | None, Tensor | None]:
        """The entries, and for each row either its selection or how many it sees."""
        return self.kv_cache.pages("entries", layer, tile), own.selected, None

    # ---- Experts

    def choose_experts(self, routing: Routing, layer: int, tile: Tile, logits: Tensor) -> None:
        w = self.blocks[layer]
        biases, bias_rows = w["exp_probs_b.bias"], None
        if tile.has_image:  # an image's positions have a bias of their own
            text, biases = biases, self.scratch.take(2, biases.width)
            self.backend.copy([(biases.slice(0, 1), text), (biases.slice(1, 2), w["exp_probs_b_vl.bias"])])
            bias_rows = self.scratch.put((tile.tokens < 0).astype(np.int32))
        self.mixture.route(routing, layer, tile, logits, biases, bias_rows)

    def shared_expert(self, out: Tensor, layer: int, gate: Tensor, up: Tensor) -> None:
        self.backend.swiglu(gate, gate, up, self.layout.swiglu_limits[layer])
        self.backend.matmul(out, gate, self.blocks[layer]["ffn_down_shexp"])

    # ---- Engram

    def engram(self, layer: int, tile: Tile, own: Tokens) -> None:
        """A tile waits only for its own rows, so the disk reads on while earlier tiles attend."""
        if self.tables.has_rows(layer, tile):
            with self.scratch.scope():
                memory = self.project(self.tables.take_rows(layer, tile), self.blocks[layer]["engram_kv"])
                query_norm, key_norm = self.tables.norms[layer]
                self.backend.engram_gate(own.streams, memory, query_norm, key_norm, self.layout.norm_epsilon)

    # ---- Exact suffix pruning

    def prune(self, run: Pass, layer: int, tokens: Tokens) -> None:
        """Rows whose output here would reach no needed position are only remembered, and leave the pass."""
        leaving, kept = self._split(layer, run.batch)
        if kept.rows == run.batch.rows:
            return
        for tile in run.tiles() if self.tables.has_rows(layer, run.batch.tiles[0]) else ():
            self.engram(layer, tile, tokens.of(tile))
        for tile in run.tiles(leaving):
            x = self.scratch.take(tile.rows, self.layout.width)
            streams, step_weights = run.gather(tile, tokens.streams), run.gather(tile, tokens.step_weights)
            self.read(x, streams, step_weights, self.blocks[layer]["attn_norm"])
            entry = self.project(x, self.blocks[layer]["attn_kv"])
            self.remember(layer, tile, x, entry, self.rotary.of(layer, tile))
        run.keep_only(kept)
        self.tables.read_ahead(run.batch.tiles, layer + 1)

    def _split(self, layer: int, batch: Batch) -> tuple[Batch, Batch]:
        """The rows that leave before a layer, and those that go through it. Cancelled ones are in neither."""
        reach = (self.layout.layers - 1 - layer) * (self.layout.window - 1)
        prunes = self.pruning and layer >= self._first_pruned
        return batch.split(lambda chunk: chunk.first_needed - reach if prunes else 0)
