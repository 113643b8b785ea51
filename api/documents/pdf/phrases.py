"""Joins glyphs into phrases, which end at a wide gap, a table's rule or a blank to be filled in."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

from haloq.api.documents.notation import Mark, marked
from haloq.api.documents.pdf.drawings import Drawings
from haloq.api.documents.pdf.geometry import Box
from haloq.api.documents.pdf.glyphs import Glyph, is_right_to_left

# Distances are in units of the font's size.
CELL_GAP = 1.0
_WORD_GAP = 0.2
_RULED_GAP = 0.1  # a browser's cells may be closer than words
_LONGEST_EXPONENT = 16
_BAND = 16  # points in a band of the index of runs
_MOST_HOSTS = 50
_LONGEST_FRACTION = 40


@dataclass(frozen=True)
class Phrase:
    text: str
    box: Box
    baseline: float
    size: float
    after_rule: bool = False

    @classmethod
    def in_box(cls, text: str, box: Box) -> "Phrase":
        """For what has no glyphs, such as a form's value."""
        size = min(max(box.height, 1), 12)
        return cls(text, box, box.top - min(box.height, 24) / 2 - size / 3, size)


def read_phrases(glyphs: Sequence[Glyph], drawings: Drawings) -> Iterator[Phrase]:
    bands: dict[int, list[list[Glyph]]] = defaultdict(list)
    runs = []
    for run, after_rule in _runs(_with_fractions(glyphs, drawings), drawings):
        band = int(run[0].baseline // _BAND)
        if not any(
            _fill_gap(host, run) for at in (band - 1, band, band + 1) for host in bands[at][-_MOST_HOSTS:]
        ):
            runs.append((run, after_rule))
            bands[band].append(run)
    return (_phrase(run, drawings, after_rule) for run, after_rule in runs)


def _with_fractions(glyphs: Sequence[Glyph], drawings: Drawings) -> list[Glyph]:
    """Each becomes one glyph. Its bar would otherwise pass for a stroke through an exponent."""
    joined, at = list(glyphs[:1]), 1
    while at < len(glyphs):
        lead, glyph, count = joined[-1], glyphs[at], 1
        if 0.2 * lead.size < glyph.baseline - lead.baseline < 1.2 * lead.size:
            glyph, count = _fraction(lead, glyphs[at : at + _LONGEST_FRACTION], drawings) or (glyph, 1)
        joined.append(glyph)
        at += count
        if count > 1 and at < len(glyphs):
            glyphs[at].spaced |= glyphs[at].text[:1].isalnum()
    return joined


def _fraction(lead: Glyph, rest: Sequence[Glyph], drawings: Drawings) -> tuple[Glyph, int] | None:
    """Its bar goes on from the middle of the glyph before it. With the number of glyphs that it takes."""
    for bar in drawings.rules_between(lead.baseline + 0.1 * lead.size, lead.baseline + 0.5 * lead.size):
        if not -0.1 * lead.size < bar.left - lead.box.right < CELL_GAP * lead.size:
            continue
        room = bar._replace(bottom=bar.bottom - 1.2 * lead.size, top=bar.top + 1.2 * lead.size)
        stack = list(takewhile(room.holds_middle_of, (glyph.box for glyph in rest)))
        over = [glyph for glyph in rest[: len(stack)] if glyph.baseline > bar.top]
        under = [glyph for glyph in rest[: len(stack)] if glyph.baseline <= bar.top]
        if over and under and all(glyph.baseline < lead.baseline for glyph in under):
            texts = (_phrase(part, drawings, False).text for part in (over, under))
            text = "/".join(each if each.isalnum() else f"({each})" for each in texts)
            box = lead.box._replace(left=bar.left, right=bar.right)
            drawings.remove_rule(bar)
            return replace(lead, text=text, box=box, spaced=True, edges=None), len(stack)
    return None


def _fill_gap(host: list[Glyph], run: list[Glyph]) -> bool:
    """An exponent or a word may be drawn long after the line that has left a gap for it."""
    left, right, size = run[0].box.left, run[-1].box.right, host[0].size
    if (
        abs(run[0].baseline - host[0].baseline) > 0.6 * size
        or not host[0].box.left < left < right < host[-1].box.right
    ):
        return False
    at = bisect_right(host, left, key=lambda glyph: glyph.box.left)
    if not 0 < at < len(host):
        return False
    before, after = left - host[at - 1].box.right, host[at].box.left - right
    if min(before, after) < -0.1 * size:
        return False
    run[0].spaced, host[at].spaced = before > _WORD_GAP * size, after > _WORD_GAP * size
    host[at:at] = run
    return True


def _runs(glyphs: Sequence[Glyph], drawings: Drawings) -> Iterator[tuple[list[Glyph], bool]]:
    """Each with whether it follows a table's rule."""
    run: list[Glyph] = []
    after_rule = mixed = False
    for glyph in glyphs:
        mixed |= is_right_to_left(glyph.text)
        if run and ((ruled := _is_ruled_off(run[-1], glyph, drawings)) or _ends_phrase(run, glyph, mixed)):
            yield run, after_rule
            run, after_rule, mixed = [], ruled, is_right_to_left(glyph.text)
        run.append(glyph)
    if run:
        yield run, after_rule


def _is_ruled_off(last: Glyph, glyph: Glyph, drawings: Drawings) -> bool:
    gap = glyph.box.left - last.box.right
    return _RULED_GAP < gap / glyph.size < 3 and drawings.has_wall(
        last.box.right, glyph.box.left, glyph.baseline
    )


def _ends_phrase(run: list[Glyph], glyph: Glyph, mixed: bool) -> bool:
    last = run[-1]
    size = max(last.size, glyph.size)
    if abs(glyph.baseline - last.baseline) > 0.7 * size:
        return True
    if mixed:  # the writing jumps where its direction changes
        return (
            is_right_to_left(last.text)
            and is_right_to_left(glyph.text)
            and last.box.gap(glyph.box) > 2 * size
        )
    may_end = last.text in "_." and glyph.text != last.text
    ends_blank = may_end and [each.text for each in run[-3:]] == [last.text] * 3
    return (ends_blank and glyph.spaced) or not -2 * size < glyph.box.left - last.box.right < CELL_GAP * size


def _phrase(run: list[Glyph], drawings: Drawings, after_rule: bool) -> Phrase:
    main = max(run, key=lambda glyph: (glyph.text.isalnum() or bool(glyph.edges), round(glyph.size)))
    lefts, bottoms, rights, tops = zip(*(glyph.box for glyph in run), strict=True)
    box = Box(min(lefts), min(bottoms), max(rights), max(tops))
    # A longer line that crosses the text belongs to the paper.
    strokes = [
        rule
        for rule in drawings.strokes_through(main.baseline, main.size, run[0].owners[0])
        if box.left - main.size < rule.left and rule.right < box.right + main.size
    ]
    if not strokes and all(glyph.baseline == main.baseline and not glyph.pen.font for glyph in run):
        plain = "".join([" " * glyph.spaced + glyph.text for glyph in run]).removeprefix(" ")
        return Phrase(plain, box, main.baseline, main.size, after_rule)
    run, texts = [letter for glyph in run for letter in glyph.letters()] if strokes else run, []
    for index, (glyph, position) in enumerate(zip(run, _positions(run), strict=True)):
        middle = (glyph.box.left + glyph.box.right) / 2
        struck = Mark.STRUCK if any(rule.left < middle < rule.right for rule in strokes) else None
        # PDFium has translated the Symbol font, unless it gives a private code.
        font = glyph.pen.font if glyph.pen.font is not Mark.SYMBOL or glyph.text >= "\ue000" else None
        texts += [
            " " * (index > 0 and _is_spaced(run[index - 1], glyph)),
            marked(glyph.text, font, position, struck),
        ]
    text = re.sub(" ".join(reversed(Mark.STRUCK.value)), " ", "".join(texts))
    return Phrase(text, box, main.baseline, main.size, after_rule)


def _is_spaced(last: Glyph, glyph: Glyph) -> bool:
    # At a step in height PDFium begins a line, and sets no space.
    stepped = abs(glyph.baseline - last.baseline) > 0.1
    return glyph.spaced or (stepped and last.box.gap(glyph.box) > _WORD_GAP * max(last.size, glyph.size))


def _positions(run: list[Glyph]) -> Iterator[Mark | None]:
    """An exponent is a short stretch that touches a neighbour, and stands higher."""
    stretches = [list(group) for _, group in groupby(run, lambda glyph: round(glyph.baseline * 2))]
    base: Glyph | None = None
    for index, stretch in enumerate(stretches):
        first, position = stretch[0], None
        if base is None and index + 1 < len(stretches) and stretches[index + 1][0].size > 1.15 * first.size:
            neighbour, touches = stretches[index + 1][0], not _is_spaced(stretch[-1], stretches[index + 1][0])
        else:
            neighbour, touches = base or first, index > 0 and not _is_spaced(stretches[index - 1][-1], first)
        rise, smaller = (
            (first.baseline - neighbour.baseline) / neighbour.size,
            first.size < 0.9 * neighbour.size,
        )
        if (
            (touches or smaller)
            and sum(len(glyph.text) for glyph in stretch) <= (_LONGEST_EXPONENT if touches else 3)
            and not first.pen.invisible
        ):
            position = Mark.RAISED if rise > 0.2 else Mark.LOWERED if rise < -0.08 and smaller else None
        base = base if position else stretch[-1]
        yield from [position] * len(stretch)
