"""The routed experts of one layer, over all the rows of a pass, so that each expert is read once."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.native import Scoring, Tensor, Type
from haloq.native._gpu import GpuBackend
from haloq.worker.files.layouts import Layout
from haloq.worker.layers.batch import TILE_ROWS, Tile
from haloq.worker.layers.model import Model
from haloq.worker.layers.passes import Pass
from haloq.worker.memory.experts.cache import ExpertCache, Groups
from haloq.worker.memory.experts.usage import Ints


def mixture_scratch_bytes(layout: Layout, tokens: int) -> int:
    pairs = tokens * layout.experts_used
    held = min(pairs, _held_pairs(layout, TILE_ROWS))
    return held * layout.width * 4 + pairs * 8 + layout.expert_count * 28 + 2048


def _held_pairs(layout: Layout, tile_rows: int) -> int:
    """A pair is one choice of one row. The experts' outputs are held for this many at a time."""
    return tile_rows * min(layout.experts_used, 4)


class Routing(NamedTuple):
    """For each row of a pass: its experts in ascending order, and their weights."""

    ids: Tensor
    weights: Tensor


class _Work(NamedTuple):
    """One layer's operands. A place is where a pair stands when they are sorted by expert."""

    layer: int
    total: Tensor
    x: Tensor
    weights: Tensor
    limit: float
    pairs: Tensor
    places: Tensor
    starts: Tensor
    outputs: Tensor
    some_matrices: Tensor  # of the streamed experts that are ready


class Mixture:
    """A row's experts are added in ascending order, whichever were in memory first."""

    def __init__(self, model: Model[Any], cache: ExpertCache, scoring: Scoring, factor: float = 1.0) -> None:
        self._model, self._cache, self._scoring, self._factor = model, cache, scoring, factor
        self._backend, self._scratch = model.backend, model.scratch
        self._hidden_width, self._used = model.layout.feed_forward_width, model.layout.experts_used
        self._experts = model.layout.expert_count
        self._held_pairs = _held_pairs(model.layout, model.tile_rows)
        self._types = {
            layer: (Type[gate.type], Type[up.type], Type[down.type])
            for layer, (gate, up, down) in model.layout.experts.items()
        }

    def read_ahead(self, run: Pass, layer: int, rows: int) -> None:
        """Decode goes round the layers, so the cache sees for itself what comes. A sweep has to say."""
        if run.is_sweep:
            self._cache.read_ahead(layer, rows)

    def new_routing(self, rows: int) -> Routing:
        return Routing(self._scratch.take(rows, self._used, Type.I32), self._scratch.take(rows, self._used))

    def route(
        self,
        routing: Routing,
        layer: int,
        tile: Tile,
        logits: Tensor,
        biases: Tensor | None = None,
        bias_rows: Tensor | None = None,
        choose: bool = True,
    ) -> None:
        """Fills the tile's rows. Without `choose`, their ids are given."""
        ids, weights = tile.of(routing.ids), tile.of(routing.weights)
        self._backend.route(ids, weights, logits, biases, bias_rows, self._scoring, self._factor, choose)
        if self._model.oversee("experts", layer, tile, ids):
            self._backend.route(ids, weights, logits, None, None, self._scoring, self._factor, False)

    def add(self, total: Tensor, run: Pass, layer: int, x: Tensor, routing: Routing, limit: float) -> None:
        """With every expert resident, the host never learns which were chosen. x may have a row a choice."""
        take, table, count = self._scratch.take, self._model.expert_table, total.rows * self._used
        assert table
        with self._scratch.scope():
            work = _Work(
                *(layer, total, x, routing.weights.reshape(count // x.rows), limit),
                pairs=take(count, 1, Type.I32),
                places=take(total.rows, self._used, Type.I32),
                starts=take(1, self._experts + 1, Type.I32),
                outputs=take(min(count, self._held_pairs), x.width),
                some_matrices=take(self._experts, 3, Type.I64),
            )
            tally = table.tallies[layer] if table.complete() else None
            self._backend.group_pairs(work.pairs, work.places, work.starts, routing.ids, tally)
            for first in range(0, count, self._held_pairs):
                if first:
                    run.report_progress()
                if not table.complete():
                    # A recording must not keep this pass, and its prompts, alive.
                    on_progress = run.report_progress if run.is_sweep else None
                    return self._model.replayer.on_host(partial(self._stream, work, first, on_progress))
                stop = min(first + self._held_pairs, count)
                self._compute(work, table.matrices[layer], first, stop)
                self._add_outputs(work, first, stop)

    def _stream(self, work: _Work, first: int, on_progress: Callable[[], None] | None) -> None:
        """The places from `first` on, as their experts come. Only a sweep reports progress."""
        if work.pairs.rows <= self._held_pairs:
            return self._stream_in_any_order(work, sweep=bool(on_progress))
        starts = self._backend.download(work.starts)[0].clip(first)
        with self._arrivals(work, starts, in_order=True, sweep=bool(on_progress)) as arrivals:
            for ready, addresses in arrivals:
                self._backend.upload(work.some_matrices, self._only(ready, addresses))
                for start, stop in _stretches(int(starts[ready[0]]), starts[ready + 1], self._held_pairs):
                    self._compute(work, work.some_matrices, start, stop)
                    self._add_outputs(work, start, stop)
                    if on_progress:
                        on_progress()

    def _stream_in_any_order(self, work: _Work, sweep: bool) -> None:
        """All the outputs can be held, so the experts run as they come and are added afterwards."""

        def compute(matrices: NDArray[np.int64]) -> None:
            self._backend.upload(work.some_matrices, matrices)
            self._compute(work, work.some_matrices, 0, work.pairs.rows)

        if isinstance(self._backend, GpuBackend):
            # A GPU starts on the hits before the host has learned of any miss.
            at_hand = self._cache.at_hand(work.layer)
            starts = self._backend.download_during(work.starts, partial(compute, at_hand))
            pending = at_hand[:, 0] == 0
        else:
            starts, pending = self._backend.download(work.starts)[0], np.ones(self._experts, np.bool_)
        with self._arrivals(work, starts, in_order=False, sweep=sweep) as arrivals:
            for ready, addresses in arrivals:
                if (new := pending[ready]).any():
                    compute(self._only(ready[new], addresses[new]))
        self._add_outputs(work, 0, work.pairs.rows)

    def _arrivals(
        self, work: _Work, starts: NDArray[np.int32], in_order: bool, sweep: bool
    ) -> closing[Groups]:
        counts = np.diff(starts)
        experts = counts.nonzero()[0]
        return closing(self._cache.stream(work.layer, experts, counts[experts], in_order, sweep))

    def _only(self, experts: Ints, addresses: NDArray[np.int64]) -> NDArray[np.int64]:
        matrices = np.zeros((self._experts, 3), np.int64)
        matrices[experts] = addresses
        return matrices

    def _compute(self, work: _Work, matrices: Tensor, first: int, stop: int) -> None:
        out, sorting = work.outputs.slice(0, stop - first), (work.pairs, work.starts)
        shape = self._hidden_width, *self._types[work.layer]
        self._backend.experts(out, work.x, work.weights, *sorting, matrices, first, *shape, work.limit)

    def _add_outputs(self, work: _Work, first: int, stop: int) -> None:
        self._backend.add_experts(work.total, work.outputs.slice(0, stop - first), work.places, first)


def _stretches(first: int, stops: NDArray[np.int32], most: int) -> Iterator[tuple[int, int]]:
    """Of at most so many places, cut where an expert stops if that is possible."""
    while first < stops[-1]:
        fitting = stops[(stops > first) & (stops <= first + most)]
        stop = int(fitting[-1]) if len(fitting) else first + most
        yield first, stop
        first = stop
