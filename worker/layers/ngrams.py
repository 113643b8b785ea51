"""A huge table on disk, whose rows are chosen by hashes of the last few tokens and added to the streams."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from haloq.native import Tensor
from haloq.worker.files.gguf import TensorInfo
from haloq.worker.files.layouts.base import Role, TensorSpec
from haloq.worker.layers.batch import Tile
from haloq.worker.layers.convolution import Convolution
from haloq.worker.layers.layer import Layer, specs
from haloq.worker.layers.step import Step
from haloq.worker.memory.counters import Counters
from haloq.worker.memory.rows import RowFetch, RowReader


def recent_tokens(tile: Tile, count: int, before_start: int) -> NDArray[np.int64]:
    """For each row, its token and those before it, newest first."""
    history, tokens = count - 1, []
    for part in tile.parts:
        if part.start < history:
            tokens.append(np.full(history - part.start, before_start, np.int32))
        tokens.append(part.chunk.tokens[max(part.start - history, 0) : part.stop])
    places = np.arange(tile.rows) + (tile.owners + 1) * history
    return np.concatenate(tokens, dtype=np.int64)[places[:, None] - np.arange(count)]


def hashed_rows(
    ngrams: NDArray[np.int64],
    multipliers: Sequence[int],
    head_starts: Sequence[int],
    head_rows: Sequence[int],
) -> NDArray[np.int64]:
    """A row of the table for each head. The bigram's come first, then as many for each longer n-gram."""
    hashes = np.bitwise_xor.accumulate(ngrams * np.array(multipliers, np.int64), axis=1)[:, 1:]
    by_head = hashes.repeat(len(head_rows) // hashes.shape[1], axis=1)
    return np.asarray(by_head % np.array(head_rows) + np.array(head_starts), np.int64)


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

    def rows_for(self, tile: Tile) -> NDArray[np.int64]:
        ngrams = recent_tokens(tile, len(self.multipliers), self.boundary)
        ngrams[:, 1:][np.logical_or.accumulate(ngrams[:, 1:] == self.boundary, axis=1)] = self.boundary
        return hashed_rows(ngrams, self.multipliers, self.head_starts, self.head_rows)


class NgramReader:
    """An `Input`: a tile's rows of the table, as they are stored."""

    def __init__(self, table: NgramTable, info: TensorInfo, counters: Counters) -> None:
        self.table, self.info, self._reader = table, info, RowReader(info, counters)
        self._pending: dict[Tile, RowFetch] = {}

    def __call__(self, tile: Tile) -> NDArray[np.uint8]:
        return (self._pending.pop(tile, None) or self._fetch(tile)).result()

    @contextmanager
    def reading(self, tiles: list[Tile]) -> Iterator[None]:
        """The rows depend only on token ids, so they are read while the blocks before theirs run."""
        try:
            for tile in tiles:
                self._pending[tile] = self._fetch(tile)
            yield
        finally:
            while self._pending:
                self._pending.popitem()[1].cancel()

    def _fetch(self, tile: Tile) -> RowFetch:
        return self._reader.fetch(self.table.rows_for(tile))


@dataclass(frozen=True, kw_only=True)
class Ngrams(Layer):
    """The rows give each stream a key, and all one value. It is added as far as key and stream match."""

    width: int
    streams: int
    taps: int
    table: NgramTable

    def parts(self) -> tuple[Layer | None, ...]:
        return (self._convolution,)

    def tensors(self) -> Iterator[TensorSpec]:
        inputs, whole = self.table.heads * self.table.row_width, self.streams * self.width
        yield from specs({"ple_key": (inputs, whole), "ple_value": (inputs, self.width)})
        yield from specs({f"ple_norm_{part}": (whole,) for part in ("key", "query", "conv")})

    def __call__(self, step: Step, streams: Tensor) -> None:
        backend, count = step.backend, self.streams
        step.ngram_rows(rows := step.take(self.table.heads * self.table.row_width))
        keys, value = step.project_all(rows, "ple_key", "ple_value")
        queries = step.norm_streams(step.take(streams.width), streams, "ple_norm_query", count)
        backend.match_streams(
            gates := step.take(count), queries, step.norm_streams(keys, keys, "ple_norm_key", count)
        )
        backend.inject_streams(gated := step.zeros(streams.width), value, gates, 1)
        backend.add(streams, gated, 1)
        backend.add(
            streams, self._convolution(step, step.norm_streams(gated, gated, "ple_norm_conv", count)), 1
        )

    @property
    def _convolution(self) -> Convolution:
        return Convolution(
            ("ple_conv1d",), (self.taps, self.streams * self.width), len(self.table.multipliers)
        )
