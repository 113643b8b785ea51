"""The addresses of sequences' pages, as operations take them."""

import numpy as np
from numpy.typing import NDArray

from haloq.worker.layers.batch import Tile
from haloq.worker.memory.needs import StateShape
from haloq.worker.memory.pages import PageMemory, State


class PageTables:
    """Rows are kept from one tile to the next, since a step changes few of them."""

    def __init__(self, pages: PageMemory, shape: StateShape) -> None:
        self._pages, self._shape = pages, shape
        self._growing: dict[State, NDArray[np.int64]] = {}
        self._fixed: dict[State, list[int]] = {}

    def width(self, tile: Tile) -> int:
        """In a decode step it is a power of two, so that the step's shape seldom changes."""
        pages = int(tile.positions.max()) // self._shape.page_tokens + 1
        return 1 << (pages - 1).bit_length() if tile.one_row_each else pages

    def growing(self, tile: Tile) -> NDArray[np.int64]:
        width, before, self._growing = self.width(tile), self._growing, {}
        table = np.zeros((len(tile.pieces), width), np.int64)
        for index, piece in enumerate(tile.pieces):
            state = piece.segment.state
            row = before.get(state)
            if row is None or len(row) != len(state.pages):
                row = np.array(self._pages.addresses(state.pages), np.int64)
            self._growing[state] = row
            table[index, : len(row)] = row[:width]
        return table

    def fixed(self, tile: Tile) -> NDArray[np.int64]:
        states, before = [piece.segment.state for piece in tile.pieces], self._fixed
        self._fixed = {state: before.get(state) or self._pages.addresses(state.fixed) for state in states}
        return np.array([self._fixed[state] for state in states], np.int64)
