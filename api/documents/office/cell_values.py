"""A workbook's number as the text that it stands for: a date, a percentage, a code or an amount."""

import re
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from decimal import Decimal

from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel

_FAR_EASTERN_DATES = {*range(27, 37), *range(50, 59)}  # built-in formats that openpyxl does not know
_LITERAL = re.compile(r'"([^"]*+)"|\[\$([^\]-]*+)[^\]]*+\]|\[[^\]]*+\]|[_*].|\\(.)|([$€£¥₹])')


@dataclass(frozen=True)
class NumberFormat:
    is_date: bool = False
    is_duration: bool = False
    is_percentage: bool = False
    least_digits: int = 0
    unit: str = ""

    @classmethod
    def of(cls, code: str) -> "NumberFormat":
        if is_date_format(code := code[:255]):
            return cls(is_date=True, is_duration=is_timedelta_format(code))
        positive = code.split(";")[0]
        unit = "".join(text for match in _LITERAL.findall(positive) for text in match).strip(" -()\xa0")
        digits = _LITERAL.sub("", positive)
        least_digits = len(digits) if set(digits) == {"0"} else 0
        return cls(is_percentage="%" in digits, least_digits=least_digits, unit=unit)

    def show(self, stored: str, epoch: datetime) -> tuple[str, str]:
        """With its kind. It is not rounded as the format would round it."""
        number = float(stored)
        if self.is_date and 0 <= number < 2_958_466:
            return _moment(from_excel(number, epoch, self.is_duration))
        exact = Decimal(stored if stored.isdigit() else f"{number:.15g}")  # Excel shows 15 digits
        if self.is_percentage:
            return f"{exact.scaleb(2):f}%", "text"
        text = f"{exact:f}" if -20 < exact.adjusted() < 20 else str(exact)
        if self.unit or len(text) < self.least_digits:
            return f"{text.zfill(self.least_digits)} {self.unit}".strip(), "text"
        return text, "integer" if text.lstrip("-").isdigit() else "number"


def built_in_code(number: int) -> str:
    """Its currency is that of whoever opens the file."""
    return "yyyy" if number in _FAR_EASTERN_DATES else BUILTIN_FORMATS.get(number, "").replace("$", "")


def _moment(value: datetime | time | timedelta) -> tuple[str, str]:
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}", "text"
    if isinstance(value, time):
        return value.isoformat(), "text"
    return (
        (value.date().isoformat(), "date") if value.time() == time() else (value.isoformat(" "), "datetime")
    )
