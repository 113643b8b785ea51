"""Moves rows in and out of a DeepSeek sequence's pages: windows, unfinished groups, entries and keys."""

import numpy as np
from numpy.typing import NDArray

from haloq.native import Pages, Tensor, Type
from haloq.worker.files.layouts import DeepseekLayout
from haloq.worker.layers.batch import Tile
from haloq.worker.layers.model import Model
from haloq.worker.models.deepseek.state import Region, StateMap


class Memory:
    """A `name` is "entries" or "keys"."""

    def __init__(self, model: Model[DeepseekLayout], packed: bool) -> None:
        self._model, self._layout, self._state = model, model.layout, StateMap(model.layout, packed)
        self._backend, self._scratch = model.backend, model.scratch

    def extend_window(self, layer: int, tile: Tile, entries: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the earlier and the new entries, and each row's range of them."""
        region = self._state.recent["window", layer]
        window, own_rows = self._extend(region, tile, self._packed(entries, region.type))
        counts = np.minimum(tile.positions + 1, self._layout.window)
        return window, self._scratch.put(np.stack([own_rows - counts + 1, counts], axis=1))

    def pool(self, name: str, layer: int, tile: Tile, values: Tensor, gates: Tensor, width: int) -> Tensor:
        """One row for each group that the tile completes. The rows of an unfinished group are kept."""
        ratio, region, half = self._layout.ratios[layer], self._state.recent[name, layer], values.width
        both = self._scratch.take(tile.rows, region.width)
        self._backend.gather(both.columns(0, half), values, None)
        self._backend.gather(both.columns(half, 2 * half), gates, None)
        joined, own_rows = self._extend(region, tile, both)
        completes = (tile.positions + 1) % ratio == 0
        firsts = own_rows[completes] + 1 - ratio
        previous = np.where(tile.positions[completes] < ratio, np.int32(-1), firsts - ratio)
        pooled, groups = self._scratch.take(len(firsts), width), np.stack([firsts, previous], axis=1)
        self._backend.pool(
            pooled, joined.columns(0, half), joined.columns(half, 2 * half), self._scratch.put(groups), ratio
        )
        return pooled

    def append(self, name: str, layer: int, tile: Tile, new: Tensor) -> None:
        region, ratio = self._region(name, layer), self._layout.ratios[layer]
        new, copies, row = self._packed(new, region.type), [], 0
        for piece in tile.pieces:
            entry, end = piece.start // ratio, piece.stop // ratio
            while entry < end:
                page, slot = divmod(entry, region.rows)
                count = min(end - entry, region.rows - slot)
                rows = region.of(self._model.pages.tensor(piece.segment.state.pages[page]))
                copies.append((rows.slice(slot, slot + count), new.slice(row, row + count)))
                entry, row = entry + count, row + count
        self._backend.copy(copies)

    def pages(self, name: str, layer: int, tile: Tile) -> Pages:
        """Those that a layer reads: its own, or its source's."""
        region = self._region(name, layer)
        return Pages(*self._model.page_tables(tile), region.offset, region.rows, region.width, region.type)

    def visible(self, layer: int, tile: Tile) -> Tensor:
        """How many entries each row sees, the one that it completes included."""
        return self._scratch.put((tile.positions + 1) // self._layout.ratios[layer])

    def rounded(self, name: str, layer: int, x: Tensor) -> Tensor:
        """As it would be stored."""
        return self._packed(x, self._region(name, layer).type)

    def _region(self, name: str, layer: int) -> Region:
        return self._state.growing[name, self._layout.kv_source(layer)]

    def _packed(self, x: Tensor, type: Type) -> Tensor:
        if type == Type.F32:
            return x
        self._backend.pack(packed := self._scratch.take(x.rows, x.width, type), x)
        return packed

    def _extend(self, region: Region, tile: Tile, new: Tensor) -> tuple[Tensor, NDArray[np.int32]]:
        """Puts each sequence's recent rows before its new ones, and keeps the last of them for next time.

        Returns the joined rows, and where the new ones are in them.
        """
        kept, starts = region.rows, tile.starts.tolist()
        joined = self._scratch.take(tile.rows + kept * len(tile.pieces), region.width, region.type)
        inward, outward = [], []
        for index, piece in enumerate(tile.pieces):
            recent = region.of(self._model.pages.tensor(piece.segment.state.fixed[region.page]))
            start, stop = starts[index] + (index + 1) * kept, starts[index + 1] + (index + 1) * kept
            inward.append((joined.slice(start - kept, start), recent))
            inward.append((joined.slice(start, stop), new.slice(starts[index], starts[index + 1])))
            outward.append((recent, joined.slice(stop - kept, stop)))
        self._backend.copy(inward)
        self._backend.copy(outward)
        return joined, np.arange(tile.rows, dtype=np.int32) + (tile.owners + 1) * kept
