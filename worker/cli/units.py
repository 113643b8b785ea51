"""Sizes and durations as people write them."""

import re

from haloq.api.wire.errors import HaloqError

_QUANTITY = re.compile(r"\s*(\d{1,15}(?:\.\d{1,15})?)\s*([a-z]*)\s*", re.ASCII)
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("ib", 1024), ("", 1024), ("b", 1000))
}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def parse_size(text: str) -> int:
    """Bytes. `GiB` and `G` count in 1024s, `GB` in 1000s."""
    return round(_parse(text, _BYTES, "a size: write it like 92GiB or 512MiB"))


def parse_duration(text: str) -> float:
    """Seconds."""
    return _parse(text, _SECONDS, "a duration: write it like 90s, 10m, 12h or 7d")


def format_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    return f"{minutes // 60} h {minutes % 60} min"


def _parse(text: str, units: dict[str, int], kind: str) -> float:
    match = _QUANTITY.fullmatch(text.lower())
    if not match or match[2] not in units:
        raise HaloqError(f"{text!r} is not {kind}")
    return float(match[1]) * units[match[2]]
