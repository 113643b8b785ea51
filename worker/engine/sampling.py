"""How a token is to be chosen, and what comes back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from haloq.api.wire.errors import RequestError

_GREEDY_BELOW = 1e-6  # dividing by a smaller temperature could overflow


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: penalties, bias, the mask, temperature, top_k, top_p, min_p.

    Tokens that tie at a cut-off all stay. A draw depends only on the seed, the choice and the position.
    """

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

    @property
    def adjusts(self) -> bool:
        penalised = self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1
        return bool(penalised or self.logit_bias)


class Drawn(NamedTuple):
    """Log-probabilities are the model's own, with no penalty, bias or temperature. NaN unless asked for."""

    token: int
    checksum: int  # of the row of logits, by which two runs can be compared bit for bit
    logprob: float = math.nan
    masked_logprob: float = math.nan  # among the tokens that the mask allowed
    top: Sequence[tuple[int, float]] = ()  # the likeliest tokens, whatever the mask; best first


def non_finite_logits() -> RequestError:
    return RequestError(
        "The model gave logits that are not finite numbers. Its file may be damaged: check it against "
        "the published checksum.",
        "non_finite_logits",
    )
