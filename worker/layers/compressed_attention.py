"""DeepSeek's attention: a window of recent positions, and global entries that stand for groups of them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from haloq.native import Candidates, Pages, Tensor
from haloq.worker.layers.batch import Tile
from haloq.worker.layers.compressors import Compressor, Rows, spread
from haloq.worker.layers.layer import Layer, Transform
from haloq.worker.layers.rotary import Rotary, Rotation
from haloq.worker.layers.state_map import Borrowed, Held, Ring
from haloq.worker.layers.step import Seen, Step, joined_rows


@dataclass(frozen=True)
class EntryIndexer(Layer):
    """Chooses the entries that a row attends to, in this block and in those up to the next indexer."""

    keys: Rows
    ratio: int
    spreads: bool = False  # its queries, as a `BiasedCompressor` does its keys
    candidates: Candidates = Candidates.NONE  # what it does with them, in a pass that has any
    candidate_block_size: int = 0

    def __call__(self, step: Step, x: Tensor, latent: Tensor, rotation: Rotation) -> None:
        """A constant factor of the scores changes no rank, and is left out."""
        assert step.selection
        size = self.keys.width
        queries = rotation.apply(step.project(latent, "indexer.attn_q_b"), size).reshape(size)
        if self.spreads:
            queries = spread(step, queries)
        if step.packed:
            step.backend.pack(rounded := step.take_like(queries, size, self.keys.packed_type), queries)
            queries = rounded
        operands = queries, step.project(x, "indexer.proj"), step.input(Seen(self.ratio)), step.pages("keys")
        use = self.candidates if step.candidates else Candidates.NONE
        step.backend.select(step.selection, *operands, use, step.candidates, self.candidate_block_size)
        step.oversee(step.selection)


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(Transform):
    """One entry is key and value for all the heads. Queries and the output go through low ranks."""

    recent: Rows
    window: int
    rotary: Rotary
    ratio: int = 0  # positions to a global entry; 0 for the window alone
    compressor: Compressor | None = None  # without one, it reads what the last one wrote
    indexer: EntryIndexer | None = None
    sparse: bool = True  # attends to the last indexer's selection, or else to all the entries that it sees
    normed: bool = False  # each head's query
    rounded: bool = False  # each head's output, to E4M3, unless the arithmetic is exact

    def parts(self) -> tuple[Layer | None, ...]:
        return self.compressor, self.indexer

    def state(self, packed: bool) -> Mapping[str, Held]:
        held: dict[str, Held] = {"window": self._ring(packed)}
        if self.ratio and not self.compressor:
            held |= {"entries": Borrowed(), "keys": Borrowed()}
        return held

    def __call__(self, step: Step, out: Tensor, x: Tensor) -> None:
        backend, size, rotation = step.backend, self.recent.width, self._rotation(step)
        entry, latent = step.project_all(x, "attn_kv", "attn_q_a")
        window, ranges = self._store(step, x, entry, rotation)
        step.norm(latent, "attn_q_a_norm")
        if self.indexer:
            with step.scope():
                self.indexer(step, x, latent, rotation)
        entries, queries = self._entries(step), step.project(latent, "attn_q_b")
        if self.normed:
            backend.rms_norm(each := queries.reshape(size), each, None, step.epsilon)
        heads, sinks = step.take(queries.width), step.weights["attn_sinks"]
        rounds = self.rounded and step.packed
        backend.sparse_attention(heads, queries, sinks, window, ranges, *entries, rotation.angles, rounds)
        # The first product takes the heads group by group.
        backend.matmul(out, step.project(heads, "attn_output_a"), step.weights["attn_output_b"])

    def remember(self, step: Step, x: Tensor) -> None:
        self._store(step, x, step.project(x, "attn_kv"), self._rotation(step))

    def _store(self, step: Step, x: Tensor, entry: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Writes all that later positions see of these. Returns window entries, and each row's range."""
        if self.compressor:
            with step.scope():
                self.compressor(step, x)
        ring = self._ring(step.packed)
        rotation.apply(step.norm(entry, "attn_kv_a_norm"), entry.width)
        ranges = step.input(_WindowRanges(self.window, ring.rows), 2)
        return step.extend_recent("window", ring, entry), ranges

    def _entries(self, step: Step) -> tuple[Pages | None, Tensor | None, Tensor | None]:
        """The entries, and for each row either its selection or how many it sees."""
        if not self.ratio:
            return None, None, None
        if self.sparse:
            return step.pages("entries"), step.selection, None
        return step.pages("entries"), None, step.input(Seen(self.ratio))

    def _ring(self, packed: bool) -> Ring:
        return Ring(max(self.window - 1, 1), self.recent.width, self.recent.type(packed))

    def _rotation(self, step: Step) -> Rotation:
        return Rotation(step.backend, self.rotary.angles(step))


@dataclass(frozen=True)
class _WindowRanges:
    window: int
    kept: int

    def __call__(self, tile: Tile) -> NDArray[np.int32]:
        counts = np.minimum(tile.positions + 1, self.window)
        return np.stack([joined_rows(tile, self.kept) - counts + 1, counts], axis=1)
