"""Working hours, such as `mon-fri 19:00-07:00, sat-sun`, by the clocks of a time zone."""

import re
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from haloq.api.wire.errors import HaloqError

_DAY = 24 * 60
_WEEK = 7 * _DAY
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_NUMBERS = {name[:length]: number for number, name in enumerate(_DAYS) for length in (3, None)}
_SPAN = re.compile(r"(?:([a-z]+)(?:-([a-z]+))?)? ?(?:(\d\d?)(?::(\d\d))?-(\d\d?)(?::(\d\d))?)?", re.ASCII)


@dataclass(frozen=True)
class Hours:
    minutes: frozenset[int]  # of the week, from Monday's midnight
    zone: ZoneInfo

    @classmethod
    def parse(cls, text: str, zone: ZoneInfo) -> "Hours":
        return cls(frozenset(minute for span in text.split(",") for minute in _minutes(span)), zone)

    def include(self, moment: float) -> bool:
        clock = datetime.fromtimestamp(moment, self.zone)
        return clock.weekday() * _DAY + clock.hour * 60 + clock.minute in self.minutes

    def next_start(self, moment: float) -> float:
        """It goes by real minutes, so an hour that the zone skips or repeats needs no rule."""
        start = moment // 60 * 60
        while not self.include(start):
            start += 60
        return start


def _minutes(span: str) -> list[int]:
    """Times that pass midnight belong to the day on which they begin."""
    words = " ".join(span.lower().replace("\N{EN DASH}", "-").split()).replace(" - ", "-")
    match = _SPAN.fullmatch(words)
    if not words or not match or any(day and day not in _DAY_NUMBERS for day in match.group(1, 2)):
        raise _refusal(span, "write hours like 22:00-07:00, or mon-fri 19:00-07:00, sat-sun")
    first, last = (_DAY_NUMBERS[day] for day in (match[1] or "mon", match[2] or match[1] or "sun"))
    start, stop = (
        (_time(span, *match.group(3, 4)), _time(span, *match.group(5, 6))) if match[3] else (0, _DAY)
    )
    if start == stop or (start, stop) == (_DAY, 0):
        raise _refusal(span, "it ends as it begins. A whole day is 00:00-24:00")
    length = stop - start if stop > start else stop - start + _DAY
    days = range(first, first + (last - first) % 7 + 1)
    return [(day * _DAY + start + minute) % _WEEK for day in days for minute in range(length)]


def _time(span: str, hour: str, minute: str | None) -> int:
    minutes = int(hour) * 60 + int(minute or 0)
    if minutes > _DAY or int(minute or 0) >= 60:
        raise _refusal(span, "times go from 00:00 to 24:00")
    return minutes


def _refusal(span: str, reason: str) -> HaloqError:
    return HaloqError(f"--hours {span.strip()[:60]!r}: {reason}")
