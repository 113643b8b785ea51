"""Huge tables on disk, whose rows are chosen by hashes of the last few tokens."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from haloq.native import Type
from haloq.worker.files.gguf import TensorInfo
from haloq.worker.files.layouts.base import Role, TensorSpec
from haloq.worker.files.values import read_scales
from haloq.worker.layers.batch import Input, Tile
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.rows import RowFetch, RowReader

Ints = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class NgramTable:
    """Each head has a range of rows."""

    name: str
    rows: int
    row_width: int
    multipliers: tuple[int, ...]  # for each token of the longest n-gram, newest first
    head_starts: tuple[int, ...]
    head_rows: tuple[int, ...]
    boundary: int  # a token that stands for all before it, and for all before the start
    packed_type: Type | None = None  # of rows that the file calls plain bytes

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, (self.row_width, self.rows), Role.ON_DISK)

    @property
    def heads(self) -> int:
        return len(self.head_rows)

    def faults(self, vocabulary: int) -> Iterator[str]:
        lengths = len(self.multipliers) - 1
        if lengths < 1 or not self.heads or self.heads % lengths or len(self.head_starts) != self.heads:
            yield "the n-gram table's multipliers, offsets and sizes do not go together"
        elif (
            min(self.head_rows) < 1
            or max(map(sum, zip(self.head_starts, self.head_rows, strict=True))) > self.rows
        ):
            yield f"the n-gram heads do not fit in the {self.rows} rows of {self.name}"
        elif self.boundary >= vocabulary or max(self.multipliers) * (vocabulary - 1) >= 2**63:
            yield "the n-gram table's hashes do not suit the vocabulary"

    def ngrams(self, tile: Tile) -> Ints:
        """For each row of text, its token and those before it, newest first."""
        ngrams = _recent_tokens(tile, len(self.multipliers), self.boundary)
        ngrams[:, 1:][np.logical_or.accumulate(ngrams[:, 1:] == self.boundary, axis=1)] = self.boundary
        return ngrams

    def rows_for(self, ngrams: Ints) -> Ints:
        """A row for each head. The bigram's come first, then as many for each longer n-gram."""
        multipliers, columns, head_rows, head_starts = self._arrays
        return np.bitwise_xor.accumulate(ngrams * multipliers, axis=1)[:, columns] % head_rows + head_starts

    @cached_property
    def _arrays(self) -> list[Ints]:
        columns = np.arange(1, len(self.multipliers)).repeat(self.heads // (len(self.multipliers) - 1))
        return [np.array(x, np.int64) for x in (self.multipliers, columns, self.head_rows, self.head_starts)]


@dataclass(frozen=True, kw_only=True)
class FoldedTable(NgramTable):
    """Tokens that read alike have one id. `boundary` stands for all before the start, or before an image."""

    token_map: tuple[int, ...] = field(repr=False, hash=False)

    def ngrams(self, tile: Tile) -> Ints:
        tokens = _recent_tokens(tile, len(self.multipliers), -1)[tile.tokens >= 0]
        ended = np.logical_or.accumulate(tokens < 0, axis=1)
        return np.where(ended, self.boundary, self._folded[np.maximum(tokens, 0)])

    @cached_property
    def _folded(self) -> Ints:
        return np.array(self.token_map, np.int64)


class NgramReader:
    """Of all a model's tables, by block. They hash the same n-grams."""

    def __init__(
        self, tables: Mapping[int, NgramTable], infos: Mapping[str, TensorInfo], counters: Counters
    ) -> None:
        self._tables = tables
        self._readers = {name: RowReader(infos[name], counters) for name in {t.name for t in tables.values()}}
        self._pending: dict[tuple[int, Tile], Future[RowFetch]] = {}
        # Hashing and sorting a sweep's rows would keep a GPU waiting.
        self._starter = ThreadPoolExecutor(1, "haloq-ngrams")
        self.factors = {table.name: read_scales(infos[table.name]).item() for table in tables.values()}
        # A tile's rows as they are stored. An image's positions get zeros.
        self.inputs: dict[int, Input] = {layer: partial(self._rows, layer) for layer in tables}

    @contextmanager
    def reading(self, tiles: list[Tile]) -> Iterator[None]:
        """The rows depend only on token ids, so they are read while the blocks before theirs run."""
        try:
            self.read_ahead(tiles, 0)
            yield
        finally:
            self._cancel_reads()

    def read_ahead(self, tiles: list[Tile], first_layer: int) -> None:
        """In place of all that was asked for before."""
        self._cancel_reads()
        if tables := [(layer, table) for layer, table in self._tables.items() if layer >= first_layer]:
            ngrams = [tables[0][1].ngrams(tile) for tile in tiles]
            for layer, table in tables:
                for tile, own in zip(tiles, ngrams, strict=True):
                    self._pending[layer, tile] = self._starter.submit(self._fetch, table, own)

    def _fetch(self, table: NgramTable, ngrams: Ints) -> RowFetch:
        return self._readers[table.name].fetch(table.rows_for(ngrams))

    def _rows(self, layer: int, tile: Tile) -> NDArray[np.uint8]:
        table = self._tables[layer]
        started = self._pending.pop((layer, tile), None)  # a resident step on a GPU asks for nothing ahead
        fetch = started.result() if started else self._fetch(table, table.ngrams(tile))
        read, heads = fetch.result(), table.heads
        if tile.has_image:
            of_text, read = read, np.zeros((tile.rows * heads, read.shape[1]), np.uint8)
            read[(tile.tokens >= 0).repeat(heads)] = of_text
        return read

    def _cancel_reads(self) -> None:
        while self._pending:
            if not (started := self._pending.popitem()[1]).cancel() and not started.exception():
                started.result().cancel()


def _recent_tokens(tile: Tile, count: int, before_start: int) -> Ints:
    history, tokens = count - 1, []
    for part in tile.parts:
        if part.start < history:
            tokens.append(np.full(history - part.start, before_start, np.int32))
        tokens.append(part.chunk.tokens[max(part.start - history, 0) : part.stop])
    places = np.arange(tile.rows) + (tile.owners + 1) * history
    return np.concatenate(tokens, dtype=np.int64)[places[:, None] - np.arange(count)]
