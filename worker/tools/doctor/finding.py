"""One line of the report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    state: Literal["ok", "warn", "FAIL"] = "ok"
    remedy: str = ""

    def __str__(self) -> str:
        line = f"{self.state:<5}{self.subject:<16}{self.text}"
        return f"{line}\n{'':<21}-> {self.remedy}" if self.remedy else line
