"""Tells when an answer has begun to go round in circles."""

from collections.abc import Sequence

LEAST_ROUNDS = 4
LEAST_TOKENS = 48
LONGEST_ROUND_TOKENS = 256


def is_repeating(tokens: Sequence[int]) -> bool:
    """Whether it ends with the same tokens over and over."""
    count = len(tokens)
    for period in range(1, min(LONGEST_ROUND_TOKENS, count // LEAST_ROUNDS) + 1):
        if tokens[-1] == tokens[-1 - period] and tokens[-2] == tokens[-2 - period]:
            start = count - max(LEAST_TOKENS, LEAST_ROUNDS * period)
            if start >= 0 and tokens[start : count - period] == tokens[start + period :]:
                return True
    return False
