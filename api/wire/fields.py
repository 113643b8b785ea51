"""How the fields of a request are checked, and how a fault names its field."""

import math
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from haloq.api.wire.errors import RequestError

MAX_NESTING = 64


class Fields(BaseModel):
    """A null field counts as absent, and an unknown one is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, defer_build=True)
    ignored: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("should be an object")
        return {key: value for key, value in data.items() if value is not None and key not in cls.ignored}


def invalid(field: str, reason: str) -> RequestError:
    return RequestError(f"{field}: {reason}", "invalid_request", field)


def unsupported(field: str, reason: str) -> RequestError:
    return RequestError(f"{field}: {reason}", "unsupported_parameter", field)


def check_json(value: Any, field: str, depth: int = 1) -> None:
    """Refuse what Python's JSON reader lets through and later steps could not take."""
    if isinstance(value, dict | list):
        if depth > MAX_NESTING:
            raise invalid(field, f"is nested more than {MAX_NESTING} levels deep")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_json(item, field, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise invalid(field, f"holds the number {value}, which JSON does not have")
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = f"\\u{ord(value[error.start]):04x}"
            raise invalid(field, f"holds {half}, half of a character; was the text cut there?") from None


def printable(name: Any) -> str:
    return str(name)[:80].encode(errors="backslashreplace").decode()


def first_problem(error: ValidationError, place: str = "") -> RequestError:
    """`place` is that of what was checked, within the body."""
    problem = error.errors(include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{printable(step)}" for step in problem["loc"])
    field = (place + "".join(steps)).removeprefix(".").removesuffix(".[key]") or "body"
    if problem["type"] == "extra_forbidden":
        return unsupported(field, "is not supported, and ignoring it could change the answer; remove it")
    if problem["type"] == "missing":
        return invalid(field, "is required")
    if problem["loc"][-1:] == ("[key]",):
        return invalid(field, "should be a token id")
    return invalid(field, problem["msg"].removeprefix("Value error, ").removeprefix("Input "))
