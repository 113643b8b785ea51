"""The sentences and lines of a source, of which quotes are made, and the search for a value among them."""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from haloq.api.wire.evidence import CONTEXT_CHARACTERS, Span
from haloq.worker.frontend.evidence.numbers import Figures, Stated
from haloq.worker.frontend.evidence.values import Claim

LONGEST_PASSAGE = 400  # characters
LONGEST_QUOTE = 1200
_MOST_OCCURRENCES = 200

# Four characters before the stop leave most abbreviations and ordinals alone.
_END = re.compile(r"\n|(?<=\S{4})[.!?][\"')\]\u201d\u2019]?(?= ++[^\sa-z\d])|[。\uff01\uff1f]")
_LEAST_WRAPPED_LINE = 50
_WITHIN_WORD = re.compile(r"[^\W\u0e00-\ud7ff]{2}")  # in a script that puts spaces between words
_CONTENT = re.compile(r"\S(.*\S)?", re.S)
_LETTER_OR_TICK = re.compile(r"[\w\u2600-\u27bf\U0001f300-\U0001faff]")


@dataclass(frozen=True)
class Passage:
    start: int
    end: int
    span: Span


class Passages:
    """A table of figures has one for every few characters, so they are kept as numbers and not as objects."""

    def __init__(self, text: str, spans: Sequence[Span]) -> None:
        self.text = text
        self._spans, self._span_starts = spans, [span.start for span in spans]
        self._starts, self._ends = array("I"), array("I")
        for span in spans:
            for start, end in _cut(text, span.start, span.end):
                self._starts.append(start)
                self._ends.append(end)

    def __iter__(self) -> Iterator[Passage]:
        return map(self._at, range(len(self._starts)))

    def text_of(self, passage: Passage) -> str:
        return self.text[passage.start : passage.end]

    def around(self, passage: Passage) -> dict[str, str]:
        """The text on each side, within its page. A row's result holds its cells already."""
        span = passage.span
        before = self.text[max(span.start, passage.start - CONTEXT_CHARACTERS) : passage.start]
        after = self.text[passage.end : min(span.end, passage.end + CONTEXT_CHARACTERS)]
        return {} if span.column else {"before": before, "after": after}

    def within(self, start: int, end: int) -> list[Passage]:
        """Those that begin there."""
        return list(map(self._at, range(bisect_left(self._starts, start), bisect_left(self._starts, end))))

    def bearing(self, claims: Sequence[Claim]) -> list[Passage]:
        """The shortest runs of passages that hold all the claims."""
        found = [runs for claim in claims if (runs := self._runs(claim)) or claim.figures]
        if not found or not all(found):
            return []
        windows: dict[int, int] = {}  # the last passage, and the latest first one that will do
        for first in sorted({first for runs in found for first, _ in runs}):
            following = [(runs, bisect_left(runs, (first, 0))) for runs in found]
            if all(at < len(runs) for runs, at in following):
                windows[max(runs[at][1] for runs, at in following)] = first
        ends = ((self._at(first), self._at(last)) for last, first in windows.items())
        return [
            Passage(first.start, last.end, first.span)
            for first, last in ends
            if first.span is last.span and last.end - first.start <= LONGEST_QUOTE
        ]

    def _at(self, index: int) -> Passage:
        start = self._starts[index]
        return Passage(start, self._ends[index], self._spans[bisect_right(self._span_starts, start) - 1])

    def _runs(self, claim: Claim) -> list[tuple[int, int]]:
        """The first and last passage of each place where it stands: as written, or else by its figures."""

        @lru_cache(maxsize=1)  # one passage may have the text hundreds of times
        def has_figures(first: int, last: int) -> bool:
            return not claim.figures or bears_out(self._figures_of(first, last), claim.figures)

        runs = []
        for match in _written(claim.text).finditer(self.text) if claim.text else ():
            first, last = (bisect_right(self._starts, at) - 1 for at in (match.start(), match.end() - 1))
            if first < 0 or match.end() > self._ends[last] or match.start() >= self._ends[first]:
                continue
            start, end = self._starts[first], self._ends[last]
            splits_a_word = any(
                start < at < end and _WITHIN_WORD.match(self.text, at - 1) for at in match.span()
            )
            if not splits_a_word and has_figures(first, last):
                runs.append((first, last))
            if len(runs) == _MOST_OCCURRENCES:
                break
        if not runs and claim.figures:
            hashes, holders = self._numbers
            wanted = [hash(number) for reading in claim.figures[0].readings for number in reading]
            possible = np.unique(holders[np.isin(hashes, wanted)]).tolist()
            runs = [(at, at) for at in possible if has_figures(at, at)]
        return runs

    def _figures_of(self, first: int, last: int) -> Figures:
        return Figures.of(self.text[self._starts[first] : self._ends[last]])

    @cached_property
    def _numbers(self) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
        """The hash of each number that a passage can be read to hold, and that passage."""
        hashes, holders = array("q"), array("I")
        for at in range(len(self._starts)):
            figures = self._figures_of(at, at)
            for number in figures.numbers | figures.months:
                hashes.append(hash(number))
                holders.append(at)
        return np.asarray(hashes), np.asarray(holders)


def bears_out(figures: Figures, stated: Sequence[Stated]) -> bool:
    return all(each.is_borne_out(figures) for each in stated)


def _written(text: str) -> re.Pattern[str]:
    return re.compile(r"\s++".join(map(re.escape, text.split())), re.I)


def _cut(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    line_start = start
    for match in _END.finditer(text, start, end):
        if match[0] == "\n":
            length, line_start = match.start() - line_start, match.end()
            following = text[match.end() : match.end() + 1]
            is_wrapped = length >= _LEAST_WRAPPED_LINE and following.islower()
            if is_wrapped or (text[match.start() - 1 : match.start()] in (":", ",") and following.strip()):
                continue
        yield from _bounded(text, start, match.end())
        start = match.end()
    yield from _bounded(text, start, end)


def _bounded(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    while start < end:
        stop = min(end, start + LONGEST_PASSAGE)
        if stop < end:
            gaps = (text.rfind(gap, start + LONGEST_PASSAGE // 4, stop) for gap in ("\n", "; ", ", ", " "))
            stop = next((gap + 1 for gap in gaps if gap > 0), stop)
        if _LETTER_OR_TICK.search(text, start, stop) and (content := _CONTENT.search(text, start, stop)):
            yield content.span()
        start = stop
