"""A cell's text as a value of its column's kind."""

from datetime import date, datetime
from decimal import Decimal

from haloq.api.sources.layout import Kind

Value = str | int | float | bool | date | datetime | None


def typed(text: str, kind: Kind) -> Value:
    """It stays text if the kind cannot hold it exactly."""
    if not text:
        return None
    try:
        if kind in ("integer", "number"):
            exact = Decimal(text)
            if kind == "integer" and abs(exact) < 2**63 and exact == int(exact):
                return int(exact)
            if kind == "number" and exact.is_finite() and Decimal(repr(float(exact))) == exact:
                return float(exact)
        elif kind == "boolean":
            return {"true": True, "false": False}[text.lower()]
        elif kind == "date":
            return date.fromisoformat(text)
        elif kind == "datetime" and not (moment := datetime.fromisoformat(text)).tzinfo:
            return moment
    except (ValueError, KeyError, ArithmeticError):
        pass
    return text.encode(errors="backslashreplace").decode()
