"""Reasons to look at an answer before it is trusted."""

from dataclasses import dataclass

EMPTY = "empty"
MAX_LENGTH = "max_length"
REPETITION = "repetition"
UNSUPPORTED_NUMBER = "unsupported_number"
WARNING = "warning"

MEANINGS = {
    EMPTY: "the answer is empty",
    MAX_LENGTH: "cut short by the schema's maxLength",
    REPETITION: "stopped, because it repeated itself",
    UNSUPPORTED_NUMBER: "it states a number that its quote does not bear out",
    WARNING: "its response has a warning",
}


@dataclass(frozen=True)
class Flag:
    code: str
    field: str | None = None  # of a JSON answer

    def __str__(self) -> str:
        return (f"{self.field}: " if self.field else "") + MEANINGS.get(self.code, self.code)
