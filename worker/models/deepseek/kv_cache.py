"""Moves rows in and out of a DeepSeek sequence's pages: windows, unfinished groups, entries and keys."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from haloq.native import Pages, Tensor, Type
from haloq.worker.files.layouts import DeepseekLayout
from haloq.worker.layers.batch import Tile, owners_of, positions_of, starts_of
from haloq.worker.layers.model import Model
from haloq.worker.models.deepseek.groups import Groups, groups_of
from haloq.worker.models.deepseek.state import Region, StateMap


def _joined_rows(tile: Tile, kept: int) -> NDArray[np.int32]:
    """Where the tile's rows are, once each sequence's recent rows stand before them."""
    return np.arange(tile.rows, dtype=np.int32) + (tile.owners + 1) * kept


@dataclass(frozen=True)
class _WindowRanges:
    window: int
    kept: int

    def __call__(self, tile: Tile) -> NDArray[np.int32]:
        counts = np.minimum(tile.positions + 1, self.window)
        return np.stack([_joined_rows(tile, self.kept) - counts + 1, counts], axis=1)


@dataclass(frozen=True)
class _PooledRows:
    """The first row of each group, and of the one before it."""

    groups: Groups
    kept: int

    def __call__(self, tile: Tile) -> NDArray[np.int32]:
        indices, ratio = self.groups.indices(tile), self.groups.ratio
        firsts = _joined_rows(tile, self.kept)[self.groups.rows(tile)] + 1 - ratio
        return np.stack(
            [np.where(indices < 0, -1, firsts), np.where(indices < 1, -1, firsts - ratio)], axis=1
        )


class KvCache:
    """A `name` is "entries" or "keys"."""

    def __init__(self, model: Model[DeepseekLayout], packed: bool) -> None:
        self._model, self._layout, self._state = model, model.layout, StateMap(model.layout, packed)
        self._backend, self._scratch = model.backend, model.scratch

    def extend_window(self, layer: int, tile: Tile, entries: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the earlier and the new entries, and each row's range of them."""
        region = self._state.recent["window", layer]
        ranges = self._model.input(tile, _WindowRanges(self._layout.window, region.rows))
        return self._extend(region, tile, entries), ranges

    def pool(self, name: str, layer: int, tile: Tile, both: Tensor, width: int) -> Tensor:
        """From values and gates side by side, a row for each group. Those of an unfinished one are kept."""
        ratio, region, half = self._layout.ratios[layer], self._state.recent[name, layer], both.width // 2
        joined = self._extend(region, tile, both)
        groups = self._model.input(tile, _PooledRows(groups_of(ratio), region.rows))
        pooled = self._scratch.take(groups.rows, width)
        self._backend.pool(pooled, joined.columns(0, half), joined.columns(half, 2 * half), groups, ratio)
        return pooled

    def append(self, name: str, layer: int, tile: Tile, new: Tensor) -> None:
        model, region, groups = self._model, self._region(name, layer), groups_of(self._layout.ratios[layer])
        table, starts, _ = model.page_tables(tile)
        pages = region.pages(table, starts, model.input(tile, groups.owners))
        self._backend.store_entries(new, model.input(tile, groups.indices), pages)

    def pages(self, name: str, layer: int, tile: Tile) -> Pages:
        """Those that a layer reads: its own, or its source's."""
        return self._region(name, layer).pages(*self._model.page_tables(tile))

    def visible(self, layer: int, tile: Tile) -> Tensor:
        """How many entries each row sees, the one that it completes included."""
        return self._model.input(tile, groups_of(self._layout.ratios[layer]).visible)

    def rounded(self, name: str, layer: int, x: Tensor) -> Tensor:
        """As it would be stored."""
        if (type := self._region(name, layer).type) == Type.F32:
            return x
        self._backend.pack(packed := self._scratch.take(x.rows, x.width, type), x)
        return packed

    def _region(self, name: str, layer: int) -> Region:
        return self._state.growing[name, self._layout.kv_source(layer)]

    def _extend(self, region: Region, tile: Tile, new: Tensor) -> Tensor:
        """Each sequence's recent rows and then its new ones. The last of them are kept for next time."""
        model = self._model
        joined = self._scratch.take(tile.rows + region.rows * len(tile.parts), region.width, region.type)
        table = model.fixed_table(tile).columns(region.page, region.page + 1)
        recent = region.pages(table, model.input(tile, starts_of), model.input(tile, owners_of))
        self._backend.extend_recent(joined, new, model.input(tile, positions_of), recent)
        return joined
