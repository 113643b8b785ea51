"""The forward pass of any wiring: block by block, each over all the rows of a pass."""

from abc import abstractmethod
from bisect import bisect_left
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from haloq.native import Tensor, Type
from haloq.worker.files.values import read_floats
from haloq.worker.layers.batch import TILE_ROWS, Batch, Tile
from haloq.worker.layers.dry_run import DryStep
from haloq.worker.layers.layer import Residual
from haloq.worker.layers.mixture import Mixture, Routing, mixture_scratch_bytes
from haloq.worker.layers.model import LOGIT_ROWS, L, Model, Resources
from haloq.worker.layers.ngrams import NgramReader
from haloq.worker.layers.passes import Pass
from haloq.worker.layers.state_map import StateMap
from haloq.worker.layers.tile_step import Loaded, TileStep
from haloq.worker.layers.wired_layout import WiredLayout
from haloq.worker.layers.wiring import Wiring
from haloq.worker.memory.needs import StateShape
from haloq.worker.memory.rows import RowReader


class _Carried(NamedTuple):
    """These span the pass."""

    streams: Tensor
    shares: Tensor
    selection: Tensor | None

    def residual(self, tile: Tile) -> Residual:
        return Residual(tile.of(self.streams), tile.of(self.shares))


class Stack(Model[L]):
    replayable = True

    def __init__(self, layout: L, resources: Resources) -> None:
        super().__init__(layout, resources)
        self.wiring = wiring = self.wire(layout)
        self._mixture, self._ngrams = None, None
        if resources.experts:
            experts = next(iter(wiring.experts.values()))
            self._mixture = Mixture(self, resources.experts, experts.scoring, experts.factor)
        if table := wiring.ngram_table:
            self._ngrams = NgramReader(table, layout.tensors[table.name], resources.counters)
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
        in_pass = wiring.streams * width + wiring.shares + wiring.selection_width
        peaks = []
        for block in set(wiring.blocks):
            step = DryStep(block.all_tensors(), rows)
            # A tile has these of its own only in a pruned or dense block, so this errs on the safe side.
            residual = Residual(step.take(wiring.streams * width), step.take(wiring.shares))
            step.selection = step.take(wiring.selection_width) if wiring.selection_width else None
            x, y = step.take(width), step.take(width)
            block.begin(step, residual, x, y)
            block.remember(step, residual, x)
            peaks.append(step.peak_bytes)
        head = DryStep(wiring.head.tensors(), max(LOGIT_ROWS, sequences))
        residual = Residual(head.take(wiring.streams * width), head.take(wiring.shares))
        wiring.head.read(head, head.take(width), residual)
        if wiring.experts:
            in_pass += 2 * width + 2 * layout.experts_used
            peaks.append(mixture_scratch_bytes(layout, tokens))
        return 4 * tokens * in_pass + max(*peaks, head.peak_bytes)

    @classmethod
    def host_bytes(cls, layout: L, tokens: int) -> int:
        """A checkpoint holds one sequence's fixed pages, and a pass reads all its n-gram rows ahead."""
        shape, table = cls.shape_of_state(layout, False), cls.wire(layout).ngram_table
        held = shape.fixed_pages * shape.page_bytes
        if not table:
            return held
        rows = tokens * table.heads
        return held + RowReader.memory_bytes(layout.tensors[table.name], rows, rows)

    @classmethod
    def _state_map(cls, layout: L, packed: bool) -> StateMap:
        declared = [
            {name: held for layer in block.walk() for name, held in layer.state(packed).items()}
            for block in cls.wire(layout).blocks
        ]
        return StateMap(declared, layout.context_length)

    def _weights_of(self, layer: int) -> dict[str, Tensor]:
        """Derived ones are kept among the loaded weights, where the engine's other models find them."""
        prefix = f"blk.{layer}."
        for part in self.wiring.blocks[layer].walk():
            for name, values in part.derive(
                lambda name: read_floats(self.layout.tensors[prefix + name])
            ).items():
                if prefix + name not in self.weights:
                    self.weights[prefix + name] = self.constant(np.ascontiguousarray(values))
                self.blocks[layer][name] = self.weights[prefix + name]
        return self.blocks[layer]

    # ---- The pass

    def run_layers(self, run: Pass) -> list[Tensor]:
        wiring = self.wiring
        selection = run.carry(wiring.selection_width, Type.I32) if wiring.selection_width else None
        streams = run.carry(wiring.streams * self.layout.width)
        carried = _Carried(
            streams, run.carry(wiring.shares) if wiring.shares else streams.columns(0, 0), selection
        )
        self.embed(streams, run)
        if wiring.embedding_scale != 1:
            self.backend.scale(streams, wiring.embedding_scale)
        with self._ngrams.reading(run.batch.tiles) if self._ngrams else nullcontext():
            for layer in run.layers(self.layout.layers):
                self._prune(run, layer, carried)
                if run.batch.rows:
                    with self.scratch.scope():
                        self._block(run, layer, carried)
        return [streams]

    def logits(self, *residual: Tensor) -> Tensor:
        (streams,) = residual
        x = self.scratch.take(streams.rows, self.layout.width)
        step = TileStep(Loaded(self, self.layout.layers, self.weights, {}), streams.rows)
        with step.scope():
            self.wiring.head.read(step, x, Residual(streams, streams.columns(0, 0)))
        if self.wiring.logit_divisor != 1:
            self.backend.scale(x, 1 / self.wiring.logit_divisor)
        return self.project(x, self.weights["output"])

    def _block(self, run: Pass, layer: int, carried: _Carried) -> None:
        """All goes tile by tile but the routed experts, which take the rows of the whole pass at once."""
        block, rows, width = self.wiring.blocks[layer], run.batch.rows, self.layout.width
        if not (block.experts and self._mixture):
            for tile in run.tiles():
                step, residual = self._step(layer, tile, carried), carried.residual(tile)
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
            block.begin(
                self._step(layer, tile, carried, routing), carried.residual(tile), tile.of(x), tile.of(y)
            )
        if run.is_sweep:
            self._mixture.read_ahead(run, index + 1, self._split(run, layer + 1)[1].rows)
        self._mixture.add(y, run, index, x, routing, block.experts.limit)
        for tile in run.batch.tiles:
            block.end(self._step(layer, tile, carried), carried.residual(tile), tile.of(y))

    def _step(self, layer: int, tile: Tile, carried: _Carried, routing: Routing | None = None) -> TileStep:
        step = TileStep(self._loaded[layer], tile, routing)
        step.selection = carried.selection and tile.of(carried.selection)
        return step

    def _prune(self, run: Pass, layer: int, carried: _Carried) -> None:
        """A row without logits needs no more of the last block than what later positions see of it."""
        leaving, kept = self._split(run, layer)
        if kept.rows == run.batch.rows:
            return
        for tile in run.tiles(leaving):
            step = TileStep(self._loaded[layer], tile)
            residual = Residual(run.gather(tile, carried.streams), step.take(self.wiring.shares))
            self.wiring.blocks[layer].remember(step, residual, step.take(self.layout.width))
        run.keep_only(kept)

    def _split(self, run: Pass, layer: int) -> tuple[Batch, Batch]:
        """The rows that leave before a block, and those that go through it."""
        if self.pruning and run.is_sweep and layer == self.layout.layers - 1:
            return run.batch.split(lambda chunk: chunk.first_logit)
        return Batch([]), run.batch


class Wired(Stack[WiredLayout]):
    @staticmethod
    def wire(layout: WiredLayout) -> Wiring:
        return layout.wiring
