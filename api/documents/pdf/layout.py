"""Puts phrases in reading order.

What stands on one line is read together, whenever it was drawn: that keeps a value by its label. Only columns
of running text are kept apart, and a page that has them is read in the order in which it was drawn.
"""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, starmap

from haloq.api.documents.notation import TICKED, UNTICKED, Mark, marked, table
from haloq.api.documents.pdf.geometry import Box
from haloq.api.documents.pdf.glyphs import is_right_to_left
from haloq.api.documents.pdf.phrases import CELL_GAP, Phrase

_LEAST_PROSE_LINES = 3
_LEAST_PROSE_WORDS = 5
_MOST_COLUMNS = 60
_BAND = 8  # points in a band of the index of lines
_BOXES = (TICKED, UNTICKED)
_LEADS_IN = re.compile(r"(?:\(?(?:\d{1,3}(?:\.\d{1,3})+\.?|\w{1,4}[.)])|\W{1,3}|\[[x ]\])")


@dataclass
class _Block:
    """Lines that were drawn one below the other."""

    box: Box
    prose_lines: int = 0
    lines: int = 0

    @property
    def is_prose(self) -> bool:
        return self.prose_lines >= max(_LEAST_PROSE_LINES, self.lines / 4)


@dataclass
class _Line:
    phrases: list[Phrase]
    block: _Block
    baseline: float
    size: float
    box: Box = field(init=False)

    def __post_init__(self) -> None:
        self.box = self.phrases[0].box

    def is_level_with(self, baseline: float, size: float) -> bool:
        return abs(baseline - self.baseline) < 0.55 * min(max(self.size, size), 1.5 * min(self.size, size))


def page_text(drawn: Iterable[Phrase], added: Iterable[Phrase]) -> str:
    """`added` are the values of fields and the like, which have no place in the order of drawing."""
    lines = _drawn_lines(drawn)
    lines += [_Line([phrase], _Block(phrase.box), phrase.baseline, phrase.size) for phrase in added]
    rows, has_columns = _rows(lines)
    if not has_columns:
        rows.sort(key=lambda row: -row.baseline)
    for at in range(1, len(rows)):
        while at and _stands_just_above(rows[at], rows[at - 1]):
            rows[at - 1], rows[at], at = rows[at], rows[at - 1], at - 1
    return "".join(_written(rows)).strip()


def _stands_just_above(row: _Line, other: _Line) -> bool:
    """A table's cells are drawn one by one, and a short one is often set lower than the next."""
    return 0 < row.baseline - other.baseline < 3 * row.size and not (
        row.block.is_prose or other.block.is_prose
    )


def _drawn_lines(phrases: Iterable[Phrase]) -> list[_Line]:
    lines: list[_Line] = []
    for phrase in phrases:
        if lines and lines[-1].is_level_with(phrase.baseline, phrase.size):
            lines[-1].phrases.append(phrase)
            lines[-1].box = lines[-1].box.union(phrase.box)
        else:
            lines.append(_Line([phrase], _Block(phrase.box), phrase.baseline, phrase.size))
    for neighbour, line in [*pairwise(lines), *pairwise(reversed(lines))]:
        if _is_justified(line, neighbour):
            text = " ".join(phrase.text for phrase in line.phrases)
            line.phrases = [replace(line.phrases[0], text=text, box=line.box)]
    for above, line in zip([None, *lines], lines, strict=False):
        line.block.box = line.box
        if above and _continues(above, line):
            line.block = above.block
            line.block.box = line.block.box.union(line.box)
        text = line.phrases[-1].text
        # Chinese and Japanese have no spaces.
        is_long = text.count(" ") >= _LEAST_PROSE_WORDS - 1 or (len(text) > 12 and text[0] >= "\u2e80")
        line.block.lines += 1
        line.block.prose_lines += is_long and not _is_label(text)
    return lines


def _is_justified(line: _Line, neighbour: _Line) -> bool:
    """Whether its gaps are spaces that were stretched alike, to make it as wide as a line of prose."""
    if len(line.phrases) < 3 or len(neighbour.phrases) > 1 or any(each.after_rule for each in line.phrases):
        return False
    gaps = [before.box.gap(phrase.box) for before, phrase in pairwise(line.phrases)]
    offsets = (line.box.left - neighbour.box.left, line.box.right - neighbour.box.right)
    is_next = abs(line.baseline - neighbour.baseline) < 2 * line.size
    return is_next and max(gaps) - min(gaps) < line.size / 10 and max(map(abs, offsets)) < line.size / 4


def _continues(above: _Line, line: _Line) -> bool:
    close = 0 < above.baseline - line.baseline < 3 * max(above.size, line.size)
    return close and above.block.box.gap(line.box) < 0


def _is_label(text: str) -> bool:
    return text.endswith((":", "?", "__", "..."))


def _rows(lines: list[_Line]) -> tuple[list[_Line], bool]:
    rows: list[_Line] = []
    bands: dict[int, list[_Line]] = defaultdict(list)
    has_columns = False
    for line in lines:
        band = int(line.baseline // _BAND)
        near = [row for at in (band - 1, band, band + 1) for row in bands[at][-_MOST_COLUMNS:]]
        hosts = [
            row for row in near if row.is_level_with(line.baseline, line.size) and not _are_columns(row, line)
        ]
        has_columns |= any(_are_columns(row, line) and row.box.gap(line.box) > 0 for row in near)
        if hosts:
            host = min(hosts, key=lambda row: row.box.gap(line.box))
            host.phrases += line.phrases
            host.box = host.box.union(line.box)
        else:
            rows.append(line)
            bands[band].append(line)
    return rows, has_columns


def _are_columns(first: _Line, second: _Line) -> bool:
    if first.block.is_prose and second.block.is_prose:
        return first.box.gap(second.box) > 0
    prose, other = (first, second) if first.block.is_prose else (second, first)
    beside = prose.block.box.gap(other.box) > 0 and not _is_label(first.phrases[-1].text)
    # A short block whose every line is level with one of the prose is its numbers or its amounts.
    return prose.block.is_prose and beside and prose.block.prose_lines > 2 * _LEAST_PROSE_LINES


def _cells(row: _Line) -> list[Phrase]:
    backwards = 2 * sum(is_right_to_left(phrase.text) for phrase in row.phrases) >= len(row.phrases)
    phrases = sorted(row.phrases, key=lambda phrase: -phrase.box.right if backwards else phrase.box.left)
    cells, boxes = [[phrases[0]]], [phrases[0].box]
    for at, phrase in enumerate(phrases[1:], start=1):
        if _share_a_cell(phrases, at, boxes[-1].gap(phrase.box)):
            cells[-1].append(phrase)
            boxes[-1] = boxes[-1].union(phrase.box)
        else:
            cells.append([phrase])
            boxes.append(phrase.box)
    texts = [cell[0].text + "".join(starmap(_appended, pairwise(cell))) for cell in cells]
    if len(cells) == 2 and (_is_label(texts[0]) or _LEADS_IN.fullmatch(texts[0])):
        return [replace(cells[0][0], text=" ".join(texts), box=row.box)]
    mirrored = [
        Box(-box.right, box.bottom, -box.left, box.top) if backwards and len(cells) > 1 else box
        for box in boxes
    ]
    return [
        replace(cell[0], text=text, box=box) for cell, text, box in zip(cells, texts, mirrored, strict=True)
    ]


def _share_a_cell(phrases: Sequence[Phrase], at: int, gap: float) -> bool:
    """With the one before. A box belongs to the nearer of its neighbours."""
    before, phrase = phrases[at - 1], phrases[at]
    if phrase.after_rule:
        return False
    if (before.text in _BOXES) == (phrase.text in _BOXES):
        return gap < CELL_GAP * phrase.size
    box, other = (before, at - 2) if before.text in _BOXES else (phrase, at + 1)
    other_gap = box.box.gap(phrases[other].box) if 0 <= other < len(phrases) else math.inf
    return gap < 2 * box.size and gap < other_gap + box.size / 2


def _appended(before: Phrase, phrase: Phrase) -> str:
    """An exponent may be drawn long after its number."""
    raised = phrase.baseline - before.baseline > 0.25 * before.size and phrase.size < 0.8 * before.size
    touches = abs(phrase.box.left - before.box.right) < 0.2 * before.size
    return (
        marked(phrase.text, Mark.RAISED) if raised and touches and len(phrase.text) < 4 else f" {phrase.text}"
    )


def _written(rows: list[_Line]) -> Iterator[str]:
    grid: list[list[Phrase]] = []
    pitch = 0.0  # of the table's rows
    for above, row in zip([None, *rows], rows, strict=False):
        cells = _cells(row)
        drop = (above.baseline - row.baseline) / max(above.size, row.size) if above else 0
        # A lone cell, such as a wrapped line, stays in its table unless it runs into the second column.
        within = len(cells) > 1 or (bool(grid) and _fits(cells[0], grid[0]) and drop < max(2.2, 1.1 * pitch))
        # A table ends at a gap that is wider than its rows are high.
        most_drop = 8 if len(grid) == 1 and len(cells) <= len(grid[0]) else max(3.5, 1.3 * pitch)
        if grid and not (within and 0 < drop < most_drop and not _crowds(cells, grid[-1])):
            yield "\n" + _table(grid)
            grid = []
        pitch = max(pitch, drop) if grid else 0.0
        if not grid and not 0 <= drop < 1.9:
            yield "\n"
        if len(cells) > 1 or grid:
            grid.append(cells)
        else:
            yield "\n" + cells[0].text
    yield "\n" + _table(grid)


def _fits(cell: Phrase, header: Sequence[Phrase]) -> bool:
    return sum(cell.box.gap(other.box) < 0 for other in header) < 2 and header[0].box.left >= 0


def _crowds(cells: Sequence[Phrase], above: Sequence[Phrase]) -> bool:
    """Whether a ruled row begins another table: it has two cells under one, which is no heading over both."""
    may_span = len(above) < len(cells) and any(cell.after_rule for cell in above)
    return (
        not may_span
        and len(above) <= _MOST_COLUMNS
        and any(
            second.after_rule and cell.box.gap(first.box) < 0 and cell.box.gap(second.box) < 0
            for first, second in pairwise(cells)
            for cell in above
        )
    )


def _table(grid: list[list[Phrase]]) -> str:
    tail = []
    while grid and len(grid[-1]) == 1 and grid[-1][0].box.left < grid[0][0].box.right:
        tail.append(grid.pop()[0].text)
    columns = _columns(grid)
    if len(grid) < 2 or len(columns) > _MOST_COLUMNS:
        return "\n".join([*(" | ".join(cell.text for cell in row) for row in grid), *reversed(tail)])
    starts = [column.left for column in columns]
    rows = [[""] * len(columns) for _ in grid]
    for cells, texts in zip(grid, rows, strict=True):
        for cell in cells:
            at = next((at for at, column in enumerate(columns) if column.gap(cell.box) < 0), None)
            at = max(0, bisect_right(starts, cell.box.left) - 1) if at is None else at
            texts[at] = f"{texts[at]} {cell.text}".strip()
    for at in reversed(range(1, len(columns))):
        # Amounts are set to the right of their column, and its heading often to the left.
        if rows[0][at - 1] and not rows[0][at] and not any(texts[at - 1] for texts in rows[1:]):
            for texts in rows:
                texts[at - 1] += texts.pop(at)
    return "\n".join([table(rows), *reversed(tail)])


def _columns(grid: list[list[Phrase]]) -> list[Box]:
    """The fullest rows set them. A cell that spans several changes none."""
    columns: list[Box] = []
    for row in sorted(grid, key=len, reverse=True):
        for cell in row:
            touched = [at for at, column in enumerate(columns) if column.gap(cell.box) < 0]
            if not touched:
                columns.append(cell.box)
            elif len(touched) == 1:
                columns[touched[0]] = columns[touched[0]].union(cell.box)
            if len(columns) > _MOST_COLUMNS:
                return columns
    return sorted(columns)
