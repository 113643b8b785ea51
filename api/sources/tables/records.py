"""A row of a table, whatever file it came from."""

from collections.abc import Iterable
from dataclasses import dataclass

from haloq.api.documents.encodings import tidy


@dataclass(frozen=True)
class Record:
    line: int
    cells: list[str]  # without the empty ones at the end
    width: int  # with them
    problem: str | None = None  # why it cannot be read
    note: str | None = None  # why it may have been misread

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def tidy_cells(row: Iterable[str]) -> list[str]:
    cells = [cell if cell.isalnum() and cell.isascii() else tidy(cell) for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def column_key(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
