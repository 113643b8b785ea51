"""What a page shows beside text: pictures, rules, and boxes that may be ticked."""

import ctypes
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

from haloq.api.documents.pdf.geometry import Box

_MOST_OBJECTS = 50_000
_MOST_POINTS = 400  # of a path that may be a table's grid
_THIN = 1.6
_LEAST_BOX, _MOST_BOX = 5, 22
_MOST_COVERS = 2_000
_LIKE_SHADES = 12
WHITE = 255
_PATTERN = 191  # the shade that PDFium gives any pattern
# In units of the font's size.
_THICKEST_STROKE, _HIGHEST_WAVE, _DASH_GAP = 0.3, 0.8, 0.3
_CELL = 8  # points in a cell of the indexes


class _Cover(NamedTuple):
    """A filled rectangle, or a picture."""

    box: Box
    order: int  # of drawing
    shade: int | None


class _Band(NamedTuple):
    """Too high for a rule, but it may be a thick or wavy stroke through text."""

    box: Box
    order: int
    most_height: float  # for that, in units of the font's size


class Drawings:
    def __init__(self, page: pypdfium2.PdfPage, quarters: int) -> None:
        self.picture_area = 0.0
        self.curves = 0  # points of paths other than rules and rectangles
        self.is_blank = True
        self._rules: dict[int, list[Box]] = defaultdict(list)  # horizontal ones, by height
        self._walls: dict[int, list[Box]] = defaultdict(list)  # vertical ones, by place
        self._bands: dict[int, list[_Band]] = defaultdict(list)  # by height
        self._squares: list[Box] = []
        self._marks: list[Box] = []
        self._blots: list[Box] = []
        self._rounded: dict[Box, bool] = {}  # boxes and buttons, and whether each has a tick or a dot
        self._has_tick = False
        self._covers: dict[int, list[_Cover]] = defaultdict(list)  # by height
        self._cover_count = 0
        self._text_order: dict[int, int] = {}  # by address
        turn = pypdfium2.PdfMatrix().rotate(90 * quarters)
        objects = _objects(page.raw, raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject, turn)
        drawn = 0
        for item, kind, matrix in objects:
            if kind == raw.FPDF_PAGEOBJ_TEXT:
                self._text_order[ctypes.addressof(item.contents)] = len(self._text_order)
                continue
            if (drawn := drawn + 1) > _MOST_OBJECTS:
                break
            self.is_blank = False
            if kind == raw.FPDF_PAGEOBJ_IMAGE:
                self.picture_area += abs(matrix.a * matrix.d - matrix.b * matrix.c)
                self._add_cover(_Cover(Box(*matrix.on_rect(0, 0, 1, 1)), len(self._text_order), None))
            elif kind == raw.FPDF_PAGEOBJ_PATH:
                self._add_path(item, matrix)

    def add_rule(self, rule: Box) -> None:
        self._rules[int(rule.bottom // _CELL)].append(rule)

    def remove_rule(self, rule: Box) -> None:
        self._rules[int(rule.bottom // _CELL)].remove(rule)

    def rules_between(self, bottom: float, top: float) -> list[Box]:
        cells = range(int(bottom // _CELL), int(top // _CELL) + 1)[:8]
        return [rule for cell in cells for rule in self._rules.get(cell, ()) if bottom < rule.bottom < top]

    def strokes_through(self, baseline: float, size: float, owner: int) -> list[Box]:
        """With their dots and dashes joined. A band that is drawn before the text only highlights it."""
        bottom, top = baseline + 0.15 * size, baseline + 0.5 * size
        strokes: list[Box] = []
        for rule in sorted(self.rules_between(bottom, top), key=lambda rule: (round(rule.top), rule.left)):
            if strokes and abs(strokes[-1].top - rule.top) < 0.1 and strokes[-1].gap(rule) < _DASH_GAP * size:
                rule = strokes.pop().union(rule)
            strokes.append(rule)
        return strokes + [
            box
            for cell in range(int(bottom // _CELL), int(top // _CELL) + 1)[:8]
            for box, order, most_height in self._bands.get(cell, ())
            if bottom < (box.bottom + box.top) / 2 < top
            and box.height < most_height * size
            and order > self._text_order.get(owner, order)
        ]

    def has_wall(self, left: float, right: float, y: float) -> bool:
        if not self._walls:
            return False
        cells = range(int(left // _CELL), int(right // _CELL) + 1)[:8]
        walls = (wall for cell in cells for wall in self._walls.get(cell, ()))
        return any(left <= wall.left <= right and wall.bottom < y < wall.top for wall in walls)

    def may_conceal(self, box: Box, owner: int, shade: int) -> bool:
        """Whether text has the colour of the paper or of a rectangle, or something is drawn over it."""
        if WHITE - shade < _LIKE_SHADES:
            return True
        for cover in self._covers.get(int((box.bottom + box.top) // (2 * _CELL)), ()):
            is_over = cover.order > self._text_order.get(owner, cover.order)
            is_alike = cover.shade is not None and abs(cover.shade - shade) < _LIKE_SHADES
            if (is_over or is_alike) and cover.box.holds_middle_of(box):
                return True
        return False

    def squares(self) -> list[Box]:
        return list(dict.fromkeys(self._squares[:500]))

    def check_boxes(self, typed: Collection[Box]) -> list[tuple[Box, bool]]:
        """As a form has them once it is printed. Without a tick among them, squares may be anything.

        `typed` are the squares that hold a tick as text.
        """
        marks, blots = self._marks[:500], self._blots[:500]
        squares = self.squares()
        held = [(blot, box) for box in squares for blot in blots if _lies_in(blot, box)]
        # If every square is dark all over, they are bullets or a chart's legend.
        has_empty = len({box for _, box in held}) < len(squares)
        filled = {box for blot, box in held if has_empty or blot.width < 0.85 * box.width}
        boxes = [
            (box, box in typed or box in filled or any(_lies_in(mark, box) for mark in marks))
            for box in squares
        ]
        controls = self._controls()
        boxes = [pair for pair in boxes if not any(box.holds_middle_of(pair[0]) for box, _ in controls)]
        return controls + (boxes if any(ticked for _, ticked in boxes) else [])

    def _controls(self) -> list[tuple[Box, bool]]:
        """Those as large as a ticked one. A dot in a ring may be an icon, unless there are empty ones too."""
        sizes = {round(box.width) for box, ticked in self._rounded.items() if ticked}
        alike = [
            pair for pair in self._rounded.items() if any(abs(pair[0].width - size) < 1.5 for size in sizes)
        ]
        return alike if self._has_tick or not all(ticked for _, ticked in alike) else []

    def _add_path(self, path: Any, matrix: pypdfium2.PdfMatrix) -> None:
        count = raw.FPDFPath_CountSegments(path)
        if count > _MOST_POINTS:
            self.curves += count
            return
        fill, stroke = ctypes.c_int(), ctypes.c_int()
        raw.FPDFPath_GetDrawMode(path, fill, stroke)
        outlines = _outlines(path, count, matrix)
        for points in outlines:
            xs, ys = zip(*points, strict=True)
            box = Box(min(xs), min(ys), max(xs), max(ys))
            edges = [Box.between(*start, *end) for start, end in pairwise(points)]
            is_small = max(box.width, box.height) <= _MOST_BOX
            if min(box.width, box.height) < _THIN:
                self._add_edge(box)
            elif any(min(edge.width, edge.height) > 0.5 for edge in edges):
                self.curves += len(points)
                self._marks += [box] if is_small else []
                if len(points) == 2 and 2 * box.height < box.width and box.height < _MOST_BOX / 2:
                    self._add_edge(box)  # a slanting stroke through a value
            elif stroke.value and is_small and box.width >= _LEAST_BOX and abs(box.width - box.height) < 1.5:
                self._squares.append(box)
                self._blots += [box] if fill.value and shade_of(path) < WHITE / 2 else []
            elif is_small and fill.value and not stroke.value and shade_of(path) < WHITE / 2:
                self._blots.append(box)
            elif stroke.value:
                for edge in edges:
                    self._add_edge(edge)
            if box.width > box.height >= _THIN:
                if fill.value and len(points) <= 5 and WHITE - (shade := shade_of(path)) >= _LIKE_SHADES:
                    # A browser prints a wave as a rectangle that is filled with a pattern.
                    self._add_band(box, _HIGHEST_WAVE if shade == _PATTERN else _THICKEST_STROKE)
                elif not fill.value and len(points) > 4 and list(xs) == sorted(xs):
                    self._add_band(box, _HIGHEST_WAVE)
            if is_small and len(outlines) == 1:
                self._add_control(box, points)
            if fill.value and min(box.width, box.height) >= _LEAST_BOX and len(points) <= 6:
                self._add_cover(_Cover(box, len(self._text_order), shade_of(path)))

    def _add_control(self, box: Box, points: list[tuple[float, float]]) -> None:
        """A browser prints one as a rounded ground, its rim, and then a tick or a dot."""
        is_round = len(points) > 12 and abs(box.width - box.height) < 0.5
        latest = next(reversed(self._rounded), None)
        if latest and latest.holds_middle_of(box):
            is_tick = len(points) == 3
            if is_tick or (is_round and 0.3 < box.width / latest.width < 0.75):
                self._rounded[latest], self._has_tick = True, self._has_tick or is_tick
        elif is_round and box.width >= _LEAST_BOX + 1 and len(self._rounded) < 500:
            self._rounded[box] = False

    def _add_band(self, box: Box, most_height: float) -> None:
        bands = self._bands[int((box.bottom + box.top) // (2 * _CELL))]
        bands.append(_Band(box, len(self._text_order), most_height))

    def _add_cover(self, cover: _Cover) -> None:
        self._cover_count += 1
        cells = range(int(cover.box.bottom // _CELL), int(cover.box.top // _CELL) + 1)[:200]
        for cell in cells if self._cover_count <= _MOST_COVERS else ():
            self._covers[cell].append(cover)

    def _add_edge(self, edge: Box) -> None:
        if edge.width > 0.9 * edge.height:  # a dot is part of a dotted rule
            middle = (edge.bottom + edge.top) / 2
            self.add_rule(Box(edge.left, middle, edge.right, middle))
        else:
            self._walls[int(edge.left // _CELL)].append(edge)


def shade_of(item: Any) -> int:
    """How light an object's fill is on white paper, from 0 to `WHITE`."""
    red, green, blue, opacity = parts = [ctypes.c_uint() for _ in range(4)]
    if not raw.FPDFPageObj_GetFillColor(item, *parts):
        return 0
    return WHITE - (WHITE - (red.value + green.value + blue.value) // 3) * opacity.value // 255


def _lies_in(mark: Box, box: Box) -> bool:
    return box.holds_middle_of(mark) and box.width / 4 < mark.width < box.width * 1.6


def _objects(
    holder: Any, count: Any, get: Any, outer: pypdfium2.PdfMatrix
) -> Iterator[tuple[Any, int, pypdfium2.PdfMatrix]]:
    """With the matrix that takes each to the page."""
    own = raw.FS_MATRIX()
    for index in range(count(holder)):
        item = get(holder, index)
        kind = raw.FPDFPageObj_GetType(item)
        if kind == raw.FPDF_PAGEOBJ_TEXT:
            yield item, kind, outer
        elif raw.FPDFPageObj_GetMatrix(item, own):
            matrix = pypdfium2.PdfMatrix.from_raw(own).multiply(outer)
            if kind == raw.FPDF_PAGEOBJ_FORM:
                yield from _objects(item, raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject, matrix)
            else:
                yield item, kind, matrix


def _outlines(path: Any, count: int, matrix: pypdfium2.PdfMatrix) -> list[list[tuple[float, float]]]:
    outlines: list[list[tuple[float, float]]] = []
    x, y = ctypes.c_float(), ctypes.c_float()
    for index in range(count):
        segment = raw.FPDFPath_GetPathSegment(path, index)
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        if not outlines or raw.FPDFPathSegment_GetType(segment) == raw.FPDF_SEGMENT_MOVETO:
            outlines.append([])
        outlines[-1].append(matrix.on_point(x.value, y.value))
    return outlines
