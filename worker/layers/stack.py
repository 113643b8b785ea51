"""The forward pass of any wiring: block by block, each over all the rows of a pass."""

from abc import abstractmethod
from bisect import bisect_left
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from haloq.native import Tensor, Type
from haloq.worker.files.values import read_floats
from haloq.worker.layers.batch import TILE_ROWS, Batch, Tile
from haloq.worker.layers.dry_run import DryStep
from haloq.worker.layers.layer import Residual
from haloq.worker.layers.mixture import Mixture, Routing, mixture_scratch_bytes
from haloq.worker.layers.model import LOGIT_ROWS, L, Model, Resources
from haloq.worker.layers.ngram_tables import NgramReader
from haloq.worker.layers.passes import Pass
from haloq.worker.layers.scales import ExpertScales, expert_scales_width, has_scales, read_expert_scales
from haloq.worker.layers.state_map import StateMap
from haloq.worker.layers.tile_step import Loaded, TileStep
from haloq.worker.layers.wired_layout import WiredLayout
from haloq.worker.layers.wiring import Wiring
from haloq.worker.memory.needs import StateShape
from haloq.worker.memory.rows import RowReader, row_bytes_of


class _Carried(NamedTuple):
    """These span the pass."""

    streams: Tensor
    shares: Tensor
    selection: Tensor | None
    candidates: Tensor | None

    def residual(self, tile: Tile) -> Residual:
        return Residual(tile.of(self.streams), tile.of(self.shares))


class Stack(Model[L]):
    replayable = True

    def __init__(self, layout: L, resources: Resources) -> None:
        super().__init__(layout, resources)
        self.wiring = wiring = self.wire(layout)
        self.pruning_reach = wiring.pruning.reach(layout.layers)
        self._mixture = None
        if resources.experts:
            experts = next(iter(wiring.experts.values()))
            self._mixture = Mixture(self, resources.experts, experts.scoring, experts.factor)
        self._ngrams = NgramReader(wiring.ngram_tables, layout.tensors, resources.counters)
        self._first_shares = None
        if wiring.carries_shares:
            self._first_shares = self.constant(np.eye(1, wiring.shares, dtype=np.float32))
        self._scales = {}
        for (layer, routed_layer), tensors in zip(
            wiring.experts.items(), layout.experts.values(), strict=True
        ):
            if has_scales(tensors):
                logits, bounds = read_expert_scales(tensors, routed_layer.limit)
                self._scales[layer] = ExpertScales(self.constant(logits), bounds)
        regions, routed = self._state_map(layout, resources.packed_state).regions, list(wiring.experts)
        self._loaded = [
            Loaded(
                self,
                layer,
                self._weights_of(layer),
                regions[layer],
                self._ngrams,
                self._mixture,
                bisect_left(routed, layer),
                wiring.keeps_inputs,
            )
            for layer in range(layout.layers)
        ]

    @staticmethod
    @abstractmethod
    def wire(layout: L) -> Wiring: ...

    # ---- What it needs

    @classmethod
    def shape_of_state(cls, layout: L, packed: bool) -> StateShape:
        return cls._state_map(layout, packed).shape

    @classmethod
    def scratch_bytes(cls, layout: L, packed: bool, tokens: int, sequences: int, context: int) -> int:
        wiring, width, rows = cls.wire(layout), layout.width, min(tokens, TILE_ROWS)
        carried = [wiring.streams * width, wiring.shares, wiring.selection_width]
        if wiring.candidates and context >= wiring.candidates.least_length:
            carried.append(wiring.candidates.blocks)
        in_pass, peaks = sum(carried), [4 * rows * max(carried)]  # rows move up when others leave
        for block, layer in {block: layer for layer, block in enumerate(wiring.blocks)}.items():
            step = DryStep(layout.block_shapes[layer], packed, rows, sequences)
            residual = Residual(step.given(carried[0]), step.given(wiring.shares))
            step.selection = step.given(wiring.selection_width) if wiring.selection_width else None
            with step.scope():
                x, y = (step.given(width) if block.experts else step.take(width) for _ in range(2))
                block.recall(step, residual.streams)
                block.begin(step, residual, x, y)
                block.end(step, residual, y)
            block.remember(step, Residual(step.take(carried[0]), step.take(wiring.shares)), step.take(width))
            peaks.append(step.peak_bytes)
        head = DryStep(layout.block_shapes[layout.layers], packed, max(LOGIT_ROWS, sequences), sequences)
        residual = Residual(head.take(wiring.streams * width), head.take(wiring.shares))
        wiring.head.read(head, head.take(width), residual)
        if wiring.experts:
            in_pass += 2 * width + 2 * layout.experts_used
            peaks.append(mixture_scratch_bytes(layout, tokens) + 4 * tokens * expert_scales_width(layout))
        return 4 * tokens * in_pass + max(*peaks, head.peak_bytes)

    @classmethod
    def host_bytes(cls, layout: L, tokens: int, tile_rows: int) -> int:
        """A checkpoint holds one sequence's fixed pages, and a pass reads all its n-gram rows ahead."""
        shape = cls.shape_of_state(layout, False)
        return shape.fixed_pages * shape.page_bytes + sum(
            RowReader.memory_bytes(
                layout.tensors[table.name], tokens * table.heads, min(tokens, tile_rows) * table.heads
            )
            for table in cls.wire(layout).ngram_tables.values()
        )

    @classmethod
    def disk_bytes_for_a_row(cls, layout: L) -> int:
        tables = cls.wire(layout).ngram_tables.values()
        return sum(table.heads * row_bytes_of(layout.tensors[table.name]) for table in tables)

    @classmethod
    def _state_map(cls, layout: L, packed: bool) -> StateMap:
        wiring = cls.wire(layout)
        declared = [
            {name: held for layer in block.walk() for name, held in layer.state(packed).items()}
            for block in wiring.blocks
        ]
        return StateMap(declared, layout.context_length, wiring.paging)

    def _weights_of(self, layer: int) -> dict[str, Tensor]:
        """Derived ones are kept among the loaded weights, where the engine's other models find them."""
        prefix = f"blk.{layer}."
        for part in self.wiring.blocks[layer].walk():
            part.check()
            derived = part.derive(lambda name: read_floats(self.layout.tensors[prefix + name]))
            for start, weights in ((prefix, derived), ("", part.constants())):
                for name, values in weights.items():
                    if start + name not in self.weights:
                        self.weights[start + name] = self.constant(np.ascontiguousarray(values))
                    self.blocks[layer][name] = self.weights[start + name]
        return self.blocks[layer]

    # ---- The pass

    def run_layers(self, run: Pass) -> list[Tensor]:
        carried = self._start(run)
        with nullcontext() if self.replayer.recording else self.reading(run.batch.tiles):
            for layer in run.layers(self.layout.layers):
                recalled = self._prune(run, layer, carried)
                if run.batch.rows:
                    with self.scratch.scope():
                        self._block(run, layer, carried, recalled)
        return [carried.streams, carried.shares] if self.wiring.carries_shares else [carried.streams]

    def reading(self, tiles: list[Tile]) -> AbstractContextManager[None]:
        return self._ngrams.reading(tiles)

    def step_shape(self, tile: Tile) -> bool:
        candidates = self.wiring.candidates
        return candidates is not None and int(tile.positions.max()) + 1 >= candidates.least_length

    def logits(self, *residual: Tensor) -> Tensor:
        streams, *shares = residual
        step = TileStep(Loaded(self, self.layout.layers, self.weights, {}), streams.rows)
        x = step.take(self.layout.width)
        with step.scope():
            self.wiring.head.read(step, x, Residual(streams, shares[0] if shares else streams.columns(0, 0)))
        if self.wiring.logit_divisor != 1:
            self.backend.scale(x, 1 / self.wiring.logit_divisor)
        return step.project(x, "output")

    def _start(self, run: Pass) -> _Carried:
        wiring, candidates = self.wiring, None
        if wiring.candidates and max(part.stop for part in run.batch.parts) >= wiring.candidates.least_length:
            candidates = run.carry(wiring.candidates.blocks, Type.I32)
        streams = run.carry(wiring.streams * self.layout.width)
        shares = run.carry(wiring.shares) if wiring.shares else streams.columns(0, 0)
        self.embed(streams, run)
        if wiring.embedding_scale != 1:
            self.backend.scale(streams, wiring.embedding_scale)
        if self._first_shares:
            self.backend.zero(shares)
            self.backend.add(shares, self._first_shares, 1.0)
        selection = run.carry(wiring.selection_width, Type.I32) if wiring.selection_width else None
        return _Carried(streams, shares, selection, candidates)

    def _block(self, run: Pass, layer: int, carried: _Carried, recalled: bool) -> None:
        """All goes tile by tile but the routed experts, which take the rows of the whole pass at once."""
        block, rows, width = self.wiring.blocks[layer], run.batch.rows, self.layout.width
        if not (block.experts and self._mixture):
            for tile in run.tiles():
                step, residual = self._step(layer, tile, carried), carried.residual(tile)
                if not recalled:
                    block.recall(step, residual.streams)
                block.begin(step, residual, step.take(width), y := step.take(width))
                block.end(step, residual, y)
            return
        x, y, routing = (
            self.scratch.take(rows, width),
            self.scratch.take(rows, width),
            self._mixture.new_routing(rows),
        )
        index = self._loaded[layer].routed_index
        self._mixture.read_ahead(run, index, rows)
        for tile in run.tiles():
            step, residual = self._step(layer, tile, carried, routing), carried.residual(tile)
            if not recalled:
                block.recall(step, residual.streams)
            block.begin(step, residual, tile.of(x), tile.of(y))
        if run.is_sweep:
            self._mixture.read_ahead(run, index + 1, self._split(run, layer + 1)[1].rows)
        if scales := self._scales.get(layer):
            x = scales.apply(self.backend, self.scratch, x, *routing)
        self._mixture.add(y, run, index, x, routing, block.experts.limit)
        for tile in run.batch.tiles:
            block.end(TileStep(self._loaded[layer], tile), carried.residual(tile), tile.of(y))

    def _step(self, layer: int, tile: Tile, carried: _Carried, routing: Routing | None = None) -> TileStep:
        step = TileStep(self._loaded[layer], tile, routing)
        step.selection = carried.selection and tile.of(carried.selection)
        step.candidates = carried.candidates and tile.of(carried.candidates)
        return step

    def _prune(self, run: Pass, layer: int, carried: _Carried) -> bool:
        """Whether rows left before this block. If so, the others have had its n-grams too."""
        (leaving, kept), block = self._split(run, layer), self.wiring.blocks[layer]
        if kept.rows == run.batch.rows:
            return False
        for tile in run.tiles() if block.ngrams else ():
            block.recall(TileStep(self._loaded[layer], tile), tile.of(carried.streams))
        for tile in run.tiles(leaving):
            step, wiring = TileStep(self._loaded[layer], tile), self.wiring
            x, streams = step.take(self.layout.width), run.gather(tile, carried.streams)
            shares = run.gather(tile, carried.shares) if wiring.carries_shares else step.take(wiring.shares)
            block.remember(step, Residual(streams, shares), x)
        run.keep_only(kept)
        self._ngrams.read_ahead(run.batch.tiles, layer + 1)
        return True

    def _split(self, run: Pass, layer: int) -> tuple[Batch, Batch]:
        if not self.pruning:
            return Batch([]), run.batch
        return self.wiring.pruning.split(run, layer, self.layout.layers)


class Wired(Stack[WiredLayout]):
    @staticmethod
    def wire(layout: WiredLayout) -> Wiring:
        return layout.wiring
