"""Sizes and durations as people write them.

Sizes are ours because `G` has always counted in 1024s here, where pydantic and humanfriendly count in 1000s.
"""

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


def format_size(nbytes: int, round_up: bool = False) -> str:
    """Rounds one way, so that the least or the most that fits still fits when it is typed back."""
    for unit, scale, least in (("GiB", 2**30, 4), ("MiB", 2**20, 1), ("KiB", 2**10, 1)):
        if nbytes >= least * scale:
            hundredths = -(-nbytes * 100 // scale) if round_up else nbytes * 100 // scale
            return f"{hundredths / 100:.2f}".rstrip("0").rstrip(".") + unit
    return f"{nbytes}B"


def format_duration(seconds: float) -> str:
    from humanize import precisedelta

    if seconds < 60:
        return precisedelta(seconds, format="%.1f")
    return precisedelta(round(seconds) if seconds < 3600 else round(seconds / 60) * 60)


def _parse(text: str, units: dict[str, int], kind: str) -> float:
    match = _QUANTITY.fullmatch(text.lower())
    if not match or match[2] not in units:
        raise HaloqError(f"{text!r} is not {kind}")
    return float(match[1]) * units[match[2]]
