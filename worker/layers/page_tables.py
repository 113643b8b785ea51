"""The addresses of sequences' pages, as operations take them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.worker.layers.batch import Tile
from haloq.worker.memory.needs import StateShape
from haloq.worker.memory.pages import PageMemory, State


class _Table(NamedTuple):
    made_from: object
    addresses: NDArray[np.int64]


class PageTables:
    """Tables and their rows are kept from one tile to the next, since most steps change none of them."""

    def __init__(self, pages: PageMemory, shape: StateShape) -> None:
        self._pages, self._shape = pages, shape
        self._rows: dict[State, NDArray[np.int64]] = {}
        self._growing: _Table | None = None
        self._fixed: _Table | None = None

    def width(self, tile: Tile) -> int:
        """In a decode step it is a power of two, so that the step's shape seldom changes."""
        pages = int(tile.positions.max()) // self._shape.page_tokens + 1
        return 1 << (pages - 1).bit_length() if tile.one_row_each else pages

    def growing(self, tile: Tile) -> NDArray[np.int64]:
        states, width = [part.chunk.state for part in tile.parts], self.width(tile)
        made_from = states, [len(state.pages) for state in states], width
        if not self._growing or self._growing.made_from != made_from:
            self._rows = {state: self._row_of(state) for state in states}
            self._growing = _Table(made_from, np.zeros((len(states), width), np.int64))
            for row, state in zip(self._growing.addresses, states, strict=True):
                row[: len(state.pages)] = self._rows[state][:width]
        return self._growing.addresses

    def fixed(self, tile: Tile) -> NDArray[np.int64]:
        states = [part.chunk.state for part in tile.parts]
        if not self._fixed or self._fixed.made_from != states:
            addresses = [self._pages.addresses(state.fixed) for state in states]
            self._fixed = _Table(states, np.array(addresses, np.int64))
        return self._fixed.addresses

    def _row_of(self, state: State) -> NDArray[np.int64]:
        row = self._rows.get(state)
        if row is None or len(row) != len(state.pages):
            return np.array(self._pages.addresses(state.pages), np.int64)
        return row
