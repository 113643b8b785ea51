"""Chooses a token from logits. A draw depends only on the seed, the choice and the position."""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq import native
from haloq.api.wire.errors import RequestError

Floats = NDArray[np.float32]

_BLOCK = 256
_GREEDY_BELOW = 1e-6  # dividing by a smaller temperature could overflow


@dataclass(frozen=True)
class Sampling:
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    choice: int = 0  # its index among a request's answers
    vocabulary: int | None = None  # leaves out the logits from this id on, which are padding
    top_logprobs: int | None = None  # 0 asks only for the token's own log-probability, and None for none

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW or self.top_k == 1 or self.top_p == 0


class Drawn(NamedTuple):
    """Log-probabilities are the model's own, with no penalty, bias or temperature. NaN unless asked for."""

    token: int
    checksum: int  # of the row of logits, by which two runs can be compared bit for bit
    logprob: float = math.nan
    masked_logprob: float = math.nan  # among the tokens that the mask allowed
    top: Sequence[tuple[int, float]] = ()  # the likeliest tokens, whatever the mask; best first


class Picker:
    """Applies, in order: penalties, bias, the mask, temperature, top_k, top_p, min_p.

    Tokens that tie at a cut-off all stay. Nothing here sorts the vocabulary.
    """

    def __init__(self, sampling: Sampling, choice: int, prompt: NDArray[np.int32]) -> None:
        self._sampling = sampling
        self._choice = choice
        self._prompt = prompt
        self._counts: Counter[int] = Counter()
        self._position = 0

    def pick(self, logits: Floats, allowed: NDArray[np.bool_] | None = None) -> int:
        """`logits` must be finite, and `allowed` must hold a token. Changes nothing."""
        sampling = self._sampling
        logits = self._adjust(logits)
        tokens = None
        if allowed is not None:
            tokens = np.flatnonzero(allowed)
            logits = logits[tokens]
        if sampling.greedy:
            index = int(logits.argmax())
        elif 0 < sampling.top_k < len(logits):
            best = _best(logits, sampling.top_k)
            index = int(best[self._draw_from(logits[best])])
        else:
            index = self._draw_from(logits)
        return index if tokens is None else int(tokens[index])

    def advance(self, token: int) -> None:
        self._counts[token] += 1
        self._position += 1

    def _adjust(self, logits: Floats) -> Floats:
        sampling = self._sampling
        penalised = (
            sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1
        )
        if not penalised and not sampling.logit_bias:
            return logits
        logits = logits.copy()
        if penalised:
            written = np.fromiter(self._counts, np.intp)
            if (factor := sampling.repetition_penalty) != 1:
                seen = np.concatenate([self._prompt_tokens, written])
                values = logits[seen]
                logits[seen] = np.where(values > 0, values / factor, values * factor)
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[written] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        biased = np.fromiter(sampling.logit_bias, np.intp)
        logits[biased] += np.fromiter(sampling.logit_bias.values(), np.float32)
        return logits

    @cached_property
    def _prompt_tokens(self) -> NDArray[np.int32]:
        return np.unique(self._prompt)

    def _draw_from(self, logits: Floats) -> int:
        sampling = self._sampling
        weights, _ = native.softmax(logits, sampling.temperature)
        if sampling.min_p:
            weights = weights * (weights >= weights.max() * sampling.min_p)
        uniforms = self._uniforms()
        totals = _block_totals(weights)
        # A token is within top_p if the likelier ones sum to less. If a draw is not, only those can be.
        while True:
            index = _draw(weights, totals, uniforms)
            if sampling.top_p == 1:
                return index
            weights = weights * (weights > weights[index])
            totals = _block_totals(weights)
            if totals[-1] < sampling.top_p:
                return index

    def _uniforms(self) -> Iterator[float]:
        for draw in itertools.count():
            key = f"{self._sampling.seed} {self._choice} {self._position} {draw}"
            yield (int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest()) >> 11) / 2**53


def require_finite(logits: Floats) -> None:
    if not (math.isfinite(logits.min()) and math.isfinite(logits.max())):
        raise RequestError(
            "The model gave logits that are not finite numbers. Its file may be damaged: check it against "
            "the published checksum.",
            "non_finite_logits",
        )


def log_probabilities(logits: Floats, token: int, count: int) -> tuple[float, list[tuple[int, float]]]:
    """The log-probability of `token`, and the `count` likeliest tokens with theirs, best first."""
    _, log_sum = native.softmax(logits, 1.0)
    best = _best(logits, min(count, len(logits))) if count else np.empty(0, np.intp)
    best = best[np.argsort(-logits[best], kind="stable")[:count]]
    return float(logits[token]) - log_sum, [(int(other), float(logits[other]) - log_sum) for other in best]


def _best(logits: Floats, count: int) -> NDArray[np.intp]:
    """The places of the `count` highest logits and of their ties, in rising order."""
    peaks = np.maximum.reduceat(logits, np.arange(0, len(logits), _BLOCK))
    # `count` blocks reach this floor, so nothing below it can be among the highest.
    floor = np.partition(peaks, -count)[-count] if count <= len(peaks) else -np.inf
    places = np.flatnonzero(logits >= floor)
    values = logits[places]
    return places.compress(values >= np.partition(values, -count)[-count])


def _block_totals(weights: Floats) -> NDArray[np.float64]:
    """Running sums, a block at a time. NumPy adds in one order on every CPU."""
    return np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)


def _draw(weights: Floats, totals: NDArray[np.float64], uniforms: Iterator[float]) -> int:
    """Draw a block and then a place in it, as a running sum over the whole vocabulary is slow."""
    start = _BLOCK * int(totals.searchsorted(next(uniforms) * totals[-1], side="right"))
    sums = weights[start : start + _BLOCK].cumsum(dtype=np.float64)
    return start + int(sums.searchsorted(next(uniforms) * sums[-1], side="right"))
