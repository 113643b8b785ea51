"""Whether a passage bears out a number, however either is written."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise

_LONGEST_FIGURE = 60
_FIGURE = re.compile(r"(?<!\d)\d++(?:[.,'\u2019]\d++|[ \xa0\u202f]\d{3}(?!\d))*+|(?<![\w.])\.\d++")
_SEPARATOR = re.compile(r"(\D)")
_SCALE = re.compile(
    r"\s?(%|per ?cent|prozent|k\b|thousand|tausend|m\b|mn\b|mio\b|million|bn\b|billion|mrd\b)", re.I
)
_POWERS = {"%": -2, "p": -2, "k": 3, "t": 3, "m": 6, "b": 9, "mrd": 9}
_NEGATIVE = re.compile(r"[-\u2212\u2013(]\s?\D{0,4}\d|\d-|\bminus\b", re.I)
_LIST_MARK = re.compile(r"^[ \t]*+\d{1,2}[.)] ", re.M)
_ISO_DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)(?!\d)")
_STRUCK = re.compile(r"~~[^~]++~~")
_WORD = re.compile(r"[^\W\d_]+")
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen"
_TEENS = "fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety hundred"
_NUMBER_WORDS = {
    **{word: number for number, word in enumerate(f"{_UNITS} {_TEENS}".split())},
    **{word: 10 * tens for tens, word in enumerate(_TENS.split(), start=2)},
}
# In English, German, French, Spanish and Italian.
_MONTHS = (
    "jan january januar janvier enero gennaio",
    "feb february februar février febrero febbraio",
    "mar march märz mars marzo",
    "apr april avril abril aprile",
    "may mai mayo maggio",
    "jun june juni juin junio giugno",
    "jul july juli juillet julio luglio",
    "aug august août agosto",
    "sep sept september septembre septiembre settembre",
    "oct october oktober octobre octubre ottobre",
    "nov november novembre noviembre",
    "dec december dezember décembre diciembre dicembre",
)
_MONTH_WORDS = {word: month for month, words in enumerate(_MONTHS, start=1) for word in words.split()}

Reading = frozenset[Decimal]  # the numbers that one way of reading a figure gives


@dataclass(frozen=True)
class Figures:
    """Every number that a passage can be read to hold."""

    numbers: frozenset[Decimal]
    months: frozenset[Decimal]  # that it names
    has_negative: bool

    @classmethod
    def of(cls, text: str) -> "Figures":
        text = _STRUCK.sub(" ", text)  # what is struck out no longer holds
        numbers = {n for match in _FIGURE.finditer(text) for reading in _readings(match) for n in reading}
        words = _WORD.findall(text.lower())
        for word, following in pairwise([*words, ""]):
            if (number := _NUMBER_WORDS.get(word)) is not None:
                units = _NUMBER_WORDS.get(following, 10)
                numbers.update(map(Decimal, [number, number + units * (number >= 20 and units < 10)]))
        months = frozenset(Decimal(_MONTH_WORDS[word]) for word in words if word in _MONTH_WORDS)
        return cls(frozenset(numbers), months, bool(_NEGATIVE.search(text)))


@dataclass(frozen=True)
class Stated:
    """One figure of an answer."""

    readings: tuple[Reading, ...]
    is_month: bool = False
    is_negative: bool = False

    def is_borne_out(self, figures: Figures) -> bool:
        held = figures.numbers | figures.months if self.is_month else figures.numbers
        return any(each <= held for each in self.readings) and figures.has_negative >= self.is_negative


def stated_in_number(spelling: str) -> list[Stated]:
    """As JSON spells it. A zero is the usual way to say that there is none, and needs no figure."""
    with suppress(ArithmeticError):
        number = Decimal(spelling)
        return [Stated((frozenset({number.copy_abs()}),), is_negative=number < 0)] if number else []
    return [Stated(())]


def stated_in_text(text: str) -> list[Stated]:
    stated = []
    for match in _ISO_DATE.finditer(text):
        year, month, day = (frozenset({Decimal(part)}) for part in match.groups())
        short_year = frozenset({Decimal(match[1][2:])})
        stated += [Stated((year, short_year)), Stated((month,), is_month=True), Stated((day,))]
    rest = _ISO_DATE.sub(" ", _LIST_MARK.sub("", text) if "\n" in text.strip() else text)
    return stated + [Stated(tuple(_readings(match))) for match in _FIGURE.finditer(rest)]


def _readings(match: re.Match[str]) -> Iterator[Reading]:
    """1.234 has two. Groups that make no one number, as in a date, are each their own."""
    if len(match[0]) > _LONGEST_FIGURE:
        yield frozenset({Decimal(_SEPARATOR.sub("", match[0]))})
        return
    pieces = _SEPARATOR.split(match[0])
    groups, separators = pieces[::2], pieces[1::2]
    values = []
    if _is_grouped(groups, separators):
        values.append(Decimal("".join(groups)))
    point = separators[-1] if separators else ""
    if point in (".", ",") and point not in separators[:-1] and _is_grouped(groups[:-1], separators[:-1]):
        values.append(Decimal(f"{''.join(groups[:-1])}.{groups[-1]}"))
    scale = _SCALE.match(match.string, match.end())
    for value in values:
        yield frozenset({value})
        if scale:
            yield frozenset({value.scaleb(_POWERS.get(scale[1].lower()) or _POWERS[scale[1][0].casefold()])})
    if " " in separators:  # two figures may stand side by side
        for word in _FIGURE.finditer(match[0].replace(" ", "|")):
            yield from _readings(word) if values == [] or len(separators) > 1 else ()
    if not values or separators == [" "]:
        yield frozenset(Decimal(group) for group in groups if group)


def _is_grouped(groups: list[str], separators: list[str]) -> bool:
    """In thousands, or in lakhs."""
    if len(groups) == 1:
        return True
    middle = {len(group) for group in groups[1:-1]}
    sizes_fit = len(groups[-1]) == 3 and (middle <= {3} or (middle == {2} and separators[0] == ","))
    return sizes_fit and len(set(separators)) == 1 and 0 < len(groups[0]) <= 3 and groups[0] != "0"
