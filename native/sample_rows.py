"""The rows of `Backend.sample`'s settings and results. They mirror the structs in operations.h."""

import math
import struct
from typing import NamedTuple

import numpy as np

MOST_ALTERNATIVES = 20
NOT_FINITE, NOTHING_ALLOWED = -1, -2

RESULT = np.dtype(
    [
        ("token", "i4"),
        ("checksum", "u4"),
        ("logprob", "f4"),
        ("masked_logprob", "f4"),
        ("alternatives", [("token", "i4"), ("logprob", "f4")], MOST_ALTERNATIVES),
    ]
)
_FIXED = struct.Struct("<QIi4f")
# What follows the fixed settings: position, alternatives, forced, mask, adjustments, edited, edit.
pack_step = struct.Struct("<I5iI").pack
SETTINGS_BYTES = _FIXED.size + 7 * 4


class FixedSettings(NamedTuple):
    """Those that stay the same from token to token."""

    key: int
    vocabulary: int
    top_k: int = 0
    sharpness: float = 1.0
    top_p: float = 1.0
    widest_gap: float = math.inf
    repetition: float = 1.0

    def pack(self) -> bytes:
        return _FIXED.pack(*self)
