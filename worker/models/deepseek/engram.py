"""Engram: rows of huge tables on disk, chosen by hashes of the last few tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy.typing import NDArray

from haloq.native import Tensor, Type
from haloq.worker.files.layouts import DeepseekLayout
from haloq.worker.files.layouts.engram import Engram, EngramTable
from haloq.worker.files.values import read_floats
from haloq.worker.layers.batch import TILE_ROWS, Batch, Tile
from haloq.worker.layers.model import Model
from haloq.worker.layers.ngrams import hashed_rows, recent_tokens
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.rows import RowFetch, RowReader


def table_rows(table: EngramTable, ngrams: NDArray[np.int64]) -> NDArray[np.int64]:
    """The rows for each token, from its folded id and those before it, newest first."""
    return hashed_rows(ngrams, table.multipliers, table.first_rows, table.primes)


def engram_host_bytes(layout: DeepseekLayout, tokens: int) -> int:
    """A pass reads all its rows ahead."""
    engram = layout.engram
    if not engram:
        return 0
    rows, tile_rows = tokens * engram.columns, min(tokens, TILE_ROWS) * engram.columns
    return sum(
        RowReader.memory_bytes(layout.tensors[each.rows], rows, tile_rows) for each in engram.tables.values()
    )


class EngramTables:
    """A model without Engram has no tables, and no rows for any tile."""

    def __init__(self, model: Model[DeepseekLayout], counters: Counters) -> None:
        self._model, self._engram, infos = model, model.layout.engram, model.layout.tensors
        self._pending: dict[tuple[int, Tile], RowFetch] = {}
        self.norms: dict[int, list[Tensor]] = {}  # of the query and the key
        if not self._engram:
            return
        self._token_map = np.array(self._engram.token_map, np.int64)
        self._readers = {name: RowReader(infos[name], counters) for name in self._engram.row_counts()}
        self._inputs = {layer: partial(self._rows, layer) for layer in self._engram.tables}
        for layer, table in self._engram.tables.items():
            # One dialect has the two norms' weights already multiplied.
            factors = [read_floats(infos[name]) for name in table.gate_factors]
            self.norms[layer] = [model.constant(each) for each in [*factors, np.ones_like(factors[0])][:2]]

    @contextmanager
    def reading(self, batch: Batch) -> Iterator[None]:
        """The rows depend only on token ids, so they are read while the layers before theirs run."""
        try:
            self.read_ahead(batch.tiles, 0)
            yield
        finally:
            self._cancel_reads()

    def read_ahead(self, tiles: list[Tile], first_layer: int) -> None:
        """In place of all that was asked for before."""
        self._cancel_reads()
        if not (engram := self._engram) or first_layer > max(engram.tables):
            return
        ngrams = [self._ngrams(engram, tile)[tile.tokens >= 0] for tile in tiles]
        for layer, table in engram.tables.items():
            for tile, own in zip(tiles, ngrams, strict=True) if layer >= first_layer else ():
                rows = table_rows(table, own).reshape(-1)
                self._pending[layer, tile] = self._readers[table.rows].fetch(rows)

    def has_rows(self, layer: int, tile: Tile) -> bool:
        return (layer, tile) in self._pending

    def take_rows(self, layer: int, tile: Tile) -> Tensor:
        """Each token's, side by side. An image's positions get zeros, which change no stream."""
        model, engram = self._model, self._engram
        assert engram
        read = model.input(tile, self._inputs[layer])
        tile.inputs.pop(self._inputs[layer], None)  # too large to keep for a whole sweep
        type = Type.E4M3_32 if engram.packed else Type[model.layout.tensors[engram.tables[layer].rows].type]
        rows = model.scratch.take(read.rows, engram.row_values)
        model.backend.gather(rows, read.view(type, read.rows, engram.row_values), None)
        return rows.reshape(engram.columns * engram.row_values)

    def _rows(self, layer: int, tile: Tile) -> NDArray[np.uint8]:
        assert self._engram
        if (layer, tile) not in self._pending:  # a replayed step
            self.read_ahead([tile], layer)
        read, columns = self._pending.pop((layer, tile)).result(), self._engram.columns
        if tile.has_image:
            of_text, read = read, np.zeros((tile.rows * columns, read.shape[1]), np.uint8)
            read[(tile.tokens >= 0).repeat(columns)] = of_text
        return read

    def _cancel_reads(self) -> None:
        for pending in self._pending.values():
            pending.cancel()
        self._pending.clear()

    def _ngrams(self, engram: Engram, tile: Tile) -> NDArray[np.int64]:
        """The history ends at the start of the sequence, and at an image."""
        tokens = recent_tokens(tile, engram.ngram_length, -1)
        ended = np.logical_or.accumulate(tokens < 0, axis=1)
        return np.where(ended, engram.pad_id, self._token_map[np.maximum(tokens, 0)])
