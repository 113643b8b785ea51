"""Llama, and Granite's mixture of experts, which adds a routed feed-forward step and four multipliers."""

from dataclasses import dataclass
from math import inf

import numpy as np

from haloq.native import KEY_TILE, Pages, Scoring, Tensor, Type, rotary_angles, row_bytes
from haloq.worker.files.layouts import LlamaLayout
from haloq.worker.files.values import read_floats
from haloq.worker.layers.batch import TILE_ROWS, Batch, Tile
from haloq.worker.layers.mixture import Mixture, mixture_scratch_bytes
from haloq.worker.layers.model import Model, Resources
from haloq.worker.layers.passes import Pass
from haloq.worker.memory.needs import StateShape


@dataclass(frozen=True)
class _Rows:
    """A tile's tensors. They are made once for all layers: a small model's step would spend long on it."""

    tile: Tile
    x: Tensor
    angles: Tensor
    positions: Tensor
    visible: Tensor
    tables: tuple[Tensor, Tensor, Tensor]
    held: dict[str, Tensor]


class Llama(Model[LlamaLayout]):
    def __init__(self, layout: LlamaLayout, resources: Resources) -> None:
        super().__init__(layout, resources)
        self._entry_type = _entry_type(resources.packed_state)
        self._mixture = Mixture(self, resources.experts, Scoring.SOFTMAX) if resources.experts else None
        exponents = np.arange(0, layout.rope_size, 2) / layout.rope_size
        frequencies = (
            np.array([layout.rope_base**-exponent for exponent in exponents]) / layout.rope_linear_scale
        )
        if "rope_freqs" in layout.tensors:
            frequencies /= read_floats(layout.tensors["rope_freqs"]).reshape(-1)
        self._frequencies = frequencies.astype(np.float32)

    @staticmethod
    def shape_of_state(layout: LlamaLayout, packed: bool) -> StateShape:
        entry_bytes = row_bytes(_entry_type(packed), 2 * layout.key_value_heads * layout.head_size)
        return StateShape(layout.layers * KEY_TILE * entry_bytes, KEY_TILE, fixed_pages=0)

    @staticmethod
    def scratch_bytes(layout: LlamaLayout, packed: bool, tokens: int, sequences: int, context: int) -> int:
        in_tile = 2 * layout.width + sum(_held_widths(layout).values())
        in_pass = layout.width + layout.rope_size
        routed = 0
        if layout.experts:
            in_pass += 2 * layout.width + 2 * layout.experts_used
            routed = mixture_scratch_bytes(layout, tokens)
        return 4 * (min(tokens, TILE_ROWS) * in_tile + tokens * in_pass) + routed

    def run_layers(self, run: Pass) -> list[Tensor]:
        x = run.carry(self.layout.width)
        self.embed(x, run)
        self.backend.scale(x, self.layout.embedding_scale)
        with self.scratch.scope():
            tiles = self._describe(run.batch, x)
            for layer in run.layers(self.layout.layers):
                if self._prunes(run, layer):
                    for rows in tiles:
                        run.pulse()
                        self._remember(layer, rows)
                else:
                    self._layer(run, layer, x, tiles)
        if self._prunes(run, last := self.layout.layers - 1):
            self._finish_wanted_rows(run, last, x)
        return [x]

    def logits(self, *residual: Tensor) -> Tensor:
        x = self.norm(residual[0], self.weights["output_norm"])
        self.backend.scale(x, 1 / self.layout.logit_divisor)
        return self.project(x, self.weights["output"])

    def _prunes(self, run: Pass, layer: int) -> bool:
        """A row without logits needs no more of the last layer than its keys and values."""
        return self.pruning and run.is_sweep and layer == self.layout.layers - 1

    def _finish_wanted_rows(self, run: Pass, last: int, x: Tensor) -> None:
        run.keep_only(run.batch.with_logits())
        if run.batch.rows:
            with self.scratch.scope():
                self._layer(run, last, x.slice(0, run.batch.rows), self._describe(run.batch, x))

    def _layer(self, run: Pass, layer: int, x: Tensor, tiles: list[_Rows]) -> None:
        if self._mixture:
            self._mixture.read_ahead(run, layer, x.rows)
        for rows in tiles:
            run.pulse()
            self._attend(layer, rows)
            if not self._mixture:
                self._feed_forward(layer, rows)
        if self._mixture:
            with self.scratch.scope():
                self._experts(self._mixture, run, layer, x, tiles)

    def _remember(self, layer: int, rows: _Rows) -> Pages:
        """Stores the keys and values, and leaves the rows normed."""
        backend, layout, block = self.backend, self.layout, self.blocks[layer]
        normed, keys, values = rows.held["normed"], rows.held["k"], rows.held["v"]
        backend.rms_norm(normed, rows.x, block["attn_norm"], layout.norm_epsilon)
        backend.matmul(keys, normed, block["attn_k"])
        backend.matmul(values, normed, block["attn_v"])
        backend.rotate(keys, rows.angles, layout.head_size, 0, False)
        offset = layer * self.state_shape.page_bytes // layout.layers
        cache = Pages(*rows.tables, offset, KEY_TILE, 2 * keys.width, self._entry_type)
        backend.store_keys(keys, values, rows.positions, cache, layout.head_size)
        return cache

    def _attend(self, layer: int, rows: _Rows) -> None:
        backend, layout, block = self.backend, self.layout, self.blocks[layer]
        normed, queries, heads = rows.held["normed"], rows.held["q"], rows.held["heads"]
        cache = self._remember(layer, rows)
        backend.matmul(queries, normed, block["attn_q"])
        backend.rotate(queries, rows.angles, layout.head_size, 0, False)
        backend.attention(heads, queries, rows.visible, cache, layout.head_size, layout.attention_scale)
        backend.matmul(normed, heads, block["attn_output"])
        backend.add(rows.x, normed, layout.residual_scale)

    def _feed_forward(self, layer: int, rows: _Rows) -> None:
        backend, block, held = self.backend, self.blocks[layer], rows.held
        normed, gate, up = held["normed"], held["gate"], held["up"]
        backend.rms_norm(normed, rows.x, block["ffn_norm"], self.layout.norm_epsilon)
        backend.matmul(gate, normed, block["ffn_gate"])
        backend.matmul(up, normed, block["ffn_up"])
        backend.swiglu(gate, gate, up, inf)
        backend.matmul(normed, gate, block["ffn_down"])
        backend.add(rows.x, normed, self.layout.residual_scale)

    def _experts(self, mixture: Mixture, run: Pass, layer: int, x: Tensor, tiles: list[_Rows]) -> None:
        backend, block = self.backend, self.blocks[layer]
        normed, total = self.scratch.take(x.rows, x.width), self.scratch.take(x.rows, x.width)
        routing = mixture.new_routing(x.rows)
        backend.rms_norm(normed, x, block["ffn_norm"], self.layout.norm_epsilon)
        for rows in tiles:
            backend.matmul(rows.held["router"], rows.tile.of(normed), block["ffn_gate_inp"])
            mixture.route(routing, layer, rows.tile, rows.held["router"])
        coming = run.batch.with_logits() if self._prunes(run, layer + 1) else run.batch
        mixture.read_ahead(run, layer + 1, coming.rows)
        backend.zero(total)
        mixture.add(total, run, layer, normed, routing, inf)
        backend.add(x, total, self.layout.residual_scale)

    def _describe(self, batch: Batch, x: Tensor) -> list[_Rows]:
        put, most_rows = self.scratch.put, batch.tiles[0].rows
        held = {
            name: self.scratch.take(most_rows, width) for name, width in _held_widths(self.layout).items()
        }
        return [
            _Rows(
                tile,
                tile.of(x),
                put(rotary_angles(tile.positions, self._frequencies)),
                put(tile.positions),
                put(tile.positions + 1),
                self.page_tables(tile),
                {name: tensor.slice(0, tile.rows) for name, tensor in held.items()},
            )
            for tile in batch.tiles
        ]


def _entry_type(packed_state: bool) -> Type:
    return Type.F16 if packed_state else Type.F32


def _held_widths(layout: LlamaLayout) -> dict[str, int]:
    queries, keys = layout.heads * layout.head_size, layout.key_value_heads * layout.head_size
    hidden = layout.feed_forward_width
    widths = {"normed": layout.width, "q": queries, "k": keys, "v": keys, "heads": queries}
    return widths | ({"router": layout.expert_count} if layout.experts else {"gate": hidden, "up": hidden})
