"""Engram: rows of huge tables on disk, chosen by hashes of the last few tokens."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from haloq.native import Tensor, Type
from haloq.worker.files.layouts import DeepseekLayout
from haloq.worker.files.layouts.engram import Engram, EngramTable
from haloq.worker.files.values import read_floats
from haloq.worker.layers.batch import TILE_ROWS, Batch, Tile
from haloq.worker.layers.model import Model
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.rows import RowFetch, RowReader


def table_rows(engram: Engram, table: EngramTable, ngrams: NDArray[np.int64]) -> NDArray[np.int64]:
    """The rows for each token, from its folded id and those before it, newest first."""
    hashes = np.bitwise_xor.accumulate(ngrams * np.array(table.multipliers, np.int64), axis=1)
    by_column = hashes[:, 1:].repeat(engram.hash_heads, axis=1)
    rows: NDArray[np.int64] = by_column % np.array(table.primes) + np.array(table.first_rows)
    return rows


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
        for layer, table in self._engram.tables.items():
            # One dialect has the two norms' weights already multiplied.
            factors = [read_floats(infos[name]) for name in table.gate_factors]
            self.norms[layer] = [model.constant(each) for each in [*factors, np.ones_like(factors[0])][:2]]

    @contextmanager
    def reading(self, batch: Batch) -> Iterator[None]:
        """The rows depend only on token ids, so they are read while the layers before theirs run."""
        try:
            self.read_ahead(batch, 0)
            yield
        finally:
            self._cancel_reads()

    def read_ahead(self, batch: Batch, first_layer: int) -> None:
        """In place of all that was asked for before."""
        self._cancel_reads()
        if not (engram := self._engram) or first_layer > max(engram.tables):
            return
        ngrams = [self._ngrams(engram, tile)[tile.tokens >= 0] for tile in batch.tiles]
        for layer, table in engram.tables.items():
            for tile, own in zip(batch.tiles, ngrams, strict=True) if layer >= first_layer else ():
                rows = table_rows(engram, table, own).reshape(-1)
                self._pending[layer, tile] = self._readers[table.rows].fetch(rows)

    def has_rows(self, layer: int, tile: Tile) -> bool:
        return (layer, tile) in self._pending

    def take_rows(self, layer: int, tile: Tile) -> Tensor:
        """Each token's, side by side. An image's positions get zeros, which change no stream."""
        model, engram, read = self._model, self._engram, self._pending.pop((layer, tile)).result()
        assert engram
        if tile.has_image:
            of_text, read = read, np.zeros((tile.rows * engram.columns, read.shape[1]), np.uint8)
            read[(tile.tokens >= 0).repeat(engram.columns)] = of_text
        type = Type.E4M3_32 if engram.packed else Type[model.layout.tensors[engram.tables[layer].rows].type]
        model.backend.upload(stored := model.scratch.take(len(read), engram.row_values, type), read)
        model.backend.gather(rows := model.scratch.take(stored.rows, stored.width), stored, None)
        return rows.reshape(engram.columns * engram.row_values)

    def _cancel_reads(self) -> None:
        for pending in self._pending.values():
            pending.cancel()
        self._pending.clear()

    def _ngrams(self, engram: Engram, tile: Tile) -> NDArray[np.int64]:
        """The history ends at the start of the sequence, and at an image."""
        history = engram.ngram_length - 1
        parts = []
        for piece in tile.pieces:
            known = piece.segment.tokens[max(piece.start - history, 0) : piece.stop]
            padded = np.concatenate([np.full(piece.rows + history - len(known), -1), known])
            parts.append(padded[np.arange(piece.rows)[:, None] + np.arange(history, -1, -1)])
        tokens = np.concatenate(parts)
        ended = np.logical_or.accumulate(tokens < 0, axis=1)
        return np.where(ended, engram.pad_id, self._token_map[np.maximum(tokens, 0)])
