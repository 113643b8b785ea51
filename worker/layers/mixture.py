"""The routed experts of one layer, over all the rows of a pass, so that each expert is read once."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.native import Scoring, Tensor, Type
from haloq.worker.files.layouts import Layout
from haloq.worker.layers.batch import Tile
from haloq.worker.layers.model import Model
from haloq.worker.layers.passes import Pass
from haloq.worker.memory.experts.cache import ExpertCache

# A pair is one choice of one row. The experts' outputs are held for this many at a time.
_PAIRS = 2048


def mixture_scratch_bytes(layout: Layout, tokens: int) -> int:
    pairs = tokens * layout.experts_used
    return min(pairs, _PAIRS) * (layout.width * 4 + 64) + pairs * 32


class Routing(NamedTuple):
    """For each row of a pass: its experts in ascending order, and their weights."""

    ids: Tensor
    weights: Tensor


class Mixture:
    """A row's experts are added in ascending order, whichever were in memory first."""

    def __init__(self, model: Model[Any], cache: ExpertCache, scoring: Scoring, factor: float = 1.0) -> None:
        self._model, self._cache, self._scoring, self._factor = model, cache, scoring, factor
        self._backend, self._scratch = model.backend, model.scratch
        self._hidden_width, self._used = model.layout.feed_forward_width, model.layout.experts_used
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
        backend, scratch = self._backend, self._scratch
        choices = backend.download(routing.ids).reshape(-1)
        by_expert = choices.argsort(kind="stable").astype(np.int32)
        counts = np.bincount(choices)
        experts = counts.nonzero()[0]
        # If all the outputs can be held, the experts may run as they come and be added afterwards.
        in_order = len(choices) > _PAIRS

        def compute(
            first: int, pairs: NDArray[np.int32], addresses: NDArray[np.int64], sizes: NDArray[np.intp]
        ) -> None:
            groups = np.empty((len(sizes), 4), np.int64)
            groups[:, :3], groups[:, 3] = addresses, sizes
            out, types = outputs.slice(first, first + len(pairs)), self._types[layer]
            with scratch.scope():
                listed = scratch.put(pairs)
                backend.experts(out, x, routing.weights, listed, groups, self._hidden_width, types, limit)

        def add_outputs(pairs: NDArray[np.int32]) -> None:
            moves = np.empty((len(pairs), 2), np.int32)
            moves[:, 1] = order = pairs.argsort()
            moves[:, 0] = pairs[order] // self._used
            with scratch.scope():
                backend.add_rows(total, outputs, scratch.put(moves))

        groups = self._cache.stream(layer, experts, counts[experts], in_order=in_order, sweep=run.is_sweep)
        with scratch.scope(), closing(groups):
            outputs = scratch.take(min(len(choices), _PAIRS), x.width)
            held: list[NDArray[np.int32]] = []
            for ready, addresses in groups:
                sizes = counts[ready]
                pairs = by_expert if len(ready) == len(experts) else _pairs_of(ready, counts, by_expert)
                if not in_order:
                    compute(sum(map(len, held)), pairs, addresses, sizes)
                    held.append(pairs)
                    continue
                for first, stop, shares in _batches(sizes):
                    compute(0, pairs[first:stop], addresses[shares > 0], shares[shares > 0])
                    add_outputs(pairs[first:stop])
                    run.pulse()
            if held:
                add_outputs(np.concatenate(held))


def _pairs_of(
    experts: NDArray[np.integer], counts: NDArray[np.intp], by_expert: NDArray[np.int32]
) -> NDArray[np.int32]:
    stops = counts.cumsum()[experts].tolist()
    return np.concatenate(
        [by_expert[stop - size : stop] for stop, size in zip(stops, counts[experts].tolist(), strict=True)]
    )


def _batches(sizes: NDArray[np.intp]) -> Iterator[tuple[int, int, NDArray[np.intp]]]:
    """Stretches of at most `_PAIRS` pairs, cut between experts where possible, with each expert's share."""
    stops = sizes.cumsum()
    first = 0
    while first < stops[-1]:
        fitting = stops[(stops > first) & (stops <= first + _PAIRS)]
        stop = int(fitting[-1]) if len(fitting) else first + _PAIRS
        yield first, stop, stops.clip(first, stop) - (stops - sizes).clip(first, stop)
        first = stop
