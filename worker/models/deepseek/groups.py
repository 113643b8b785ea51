"""Which entries a tile's rows write and see, when each `ratio` positions make one entry."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from haloq.worker.layers.batch import Tile

Ints = NDArray[np.int32]


@dataclass(frozen=True)
class Groups:
    """Its methods are inputs. In a decode step every row has a group, complete or not: no shape changes."""

    ratio: int

    def rows(self, tile: Tile) -> NDArray[np.bool_] | slice:
        """Those at which a group ends."""
        return slice(None) if tile.one_row_each else self._complete(tile)

    def owners(self, tile: Tile) -> Ints:
        return tile.owners[self.rows(tile)]

    def indices(self, tile: Tile) -> Ints:
        return np.where(self._complete(tile), tile.positions // self.ratio, -1)[self.rows(tile)]

    def visible(self, tile: Tile) -> Ints:
        """For each row, with the entry that it completes."""
        return (tile.positions + 1) // self.ratio

    def phases(self, tile: Tile) -> Ints:
        return tile.positions % self.ratio

    def _complete(self, tile: Tile) -> NDArray[np.bool_]:
        complete: NDArray[np.bool_] = (tile.positions + 1) % self.ratio == 0
        return complete


@cache
def groups_of(ratio: int) -> Groups:
    """Methods are equal inputs only if their object is the same."""
    return Groups(ratio)
