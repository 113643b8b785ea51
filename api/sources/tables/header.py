"""Finds a table's header among its first rows: under a title, or not at all."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from statistics import median

from haloq.api.sources.tables.records import Record, column_key

HEADER_ROWS = 100  # the header is among the first so many rows
SAMPLE_ROWS = 2 * HEADER_ROWS

# What a value looks like, and a column's name does not.
_SHAPES = {
    "figure": re.compile(r"[-+$€£(]?\d[\d.,:/ T+-]{0,40}[%)Z€]?"),
    "address": re.compile(r"[^\s@]++@[^\s@]++|https?://\S++"),
    "sentence": re.compile(r"(?:\S++\s++){3,}+\S++(?<=[.!])|.{120,}(?<![?:])", re.S),
}
_YEAR = re.compile(r"(19|20)\d\d([-/]\d\d){0,2}")


def named(record: Record, wanted: Collection[str]) -> int:
    """How many of the wanted columns it names."""
    return len(set(map(column_key, wanted)).intersection(map(column_key, record.cells)))


def find_header(records: Sequence[Record], wanted: Collection[str]) -> Record:
    """The first row that spans the table. A title does not, though a spreadsheet pads it with empty cells."""
    usual_width = max(Counter(record.width for record in records).items(), key=lambda item: item[::-1])[0]
    filled = max(record.filled for record in records if record.width == usual_width)

    def spans_the_table(record: Record) -> bool:
        names = sum(map(bool, record.cells[1:])) + 1  # an index column has no name
        return names > filled / 2 and len(record.cells) >= filled

    candidates = range(min(len(records), HEADER_ROWS))
    at = max(candidates, key=lambda at: (named(records[at], wanted), spans_the_table(records[at])))
    if named(records[at], wanted):
        return records[at]
    # The header may leave a column unnamed. Then the first row that uses that column spans the table.
    first = at
    while first and _may_be_row(records[first - 1], records[first], filled):
        first -= 1
    is_typical = records[first].filled >= median(record.filled for record in records[first:])
    among_rows = (is_typical and first < at - 1) or holds_values(records[at], records[at + 1 :])
    return (
        records[first]
        if among_rows and not holds_values(records[first], records[first + 1 :])
        else records[at]
    )


def holds_values(record: Record, below: Sequence[Record]) -> bool:
    """Whether it looks like the rows below it, and not like their names."""
    shapes = list(map(_shape, record.cells))
    if not any(shapes) or _are_periods(
        [cell for cell, shape in zip(record.cells, shapes, strict=True) if shape]
    ):
        return False
    for at, shape in enumerate(shapes):
        others = [_shape(row.cells[at]) for row in below if at < len(row.cells) and row.cells[at]]
        alike = sum(other == shape or {other, shape} == {"sentence", None} for other in others)
        if record.cells[at] and (2 * alike < len(others) or (shape and others and shape not in others)):
            return False
    return True


def _may_be_row(record: Record, following: Record, filled: int) -> bool:
    is_next_to_it = following.line == record.line + 1 + sum(cell.count("\n") for cell in record.cells)
    return is_next_to_it and record.filled >= max(2, filled / 2)


def _shape(cell: str) -> str | None:
    return next((name for name, pattern in _SHAPES.items() if pattern.fullmatch(cell)), None)


def _are_periods(cells: list[str]) -> bool:
    """Years, months and counted columns are names."""
    counted = all(cell == str(number) for number, cell in enumerate(cells))
    in_order = all(a < b for a, b in pairwise(cells)) and all(map(_YEAR.fullmatch, cells))
    return len(cells) > 1 and (counted or in_order)
