"""Rotary positions."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend, Tensor, rotary_angles
from haloq.worker.files.gguf import TensorInfo
from haloq.worker.files.layouts.keys import Keys
from haloq.worker.files.values import read_floats
from haloq.worker.layers.batch import ByPosition
from haloq.worker.layers.step import Step


class Yarn(NamedTuple):
    """Only pairs that turn few times in the original context are slowed."""

    original_context: float
    fast_turns: float
    slow_turns: float


@dataclass(frozen=True, eq=False)
class Rotary(ByPosition):
    """Pair k turns by position * base^(-2k / size) / slowing."""

    size: int
    base: float
    slowing: float = 1.0
    yarn: Yarn | None = None
    amplitude: float = 1.0
    divisors: TensorInfo | None = None  # one more for each pair
    lag: int = 0  # positions are taken as so many earlier

    def angles(self, step: Step) -> Tensor:
        return step.input(self, self.size)

    def at(self, positions: NDArray[np.int32]) -> NDArray[np.float32]:
        positions = np.maximum(positions - self.lag, 0)
        if 2 * (count := positions.max(initial=0) + 1) <= len(positions):  # many short prompts
            angles = rotary_angles(np.arange(count, dtype=np.int32), self.frequencies)[positions]
        else:
            angles = rotary_angles(positions, self.frequencies)
        return angles if self.amplitude == 1 else angles * np.float32(self.amplitude)

    @cached_property
    def frequencies(self) -> NDArray[np.float32]:
        plain = np.array([self.base ** (-index / self.size) for index in range(0, self.size, 2)])
        slowed = self._slowed_shares(self.yarn) if self.yarn else None
        scaled = plain / self.slowing if slowed is None else plain * (1 - slowed + slowed / self.slowing)
        if self.divisors:
            scaled /= read_floats(self.divisors).reshape(-1)
        return np.asarray(scaled, np.float32)

    def _slowed_shares(self, yarn: Yarn) -> NDArray[np.float64]:
        def pair_that_turns(times: float) -> float:
            return (
                self.size
                * math.log(yarn.original_context / (2 * math.pi * times))
                / (2 * math.log(self.base))
            )

        low = max(math.floor(pair_that_turns(yarn.fast_turns)), 0)
        high = min(math.ceil(pair_that_turns(yarn.slow_turns)), self.size - 1)
        return ((np.arange(self.size // 2) - low) / max(high - low, 0.001)).clip(0, 1)


class Rotation(NamedTuple):
    """Turns the last values of each head, in place."""

    backend: Backend
    angles: Tensor

    def apply(self, x: Tensor, head_size: int) -> Tensor:
        self.backend.rotate(x, self.angles, head_size, head_size - self.angles.width, False)
        return x


def read_rotary(keys: Keys, head_size: int) -> Rotary:
    """Text has the same position on every axis, so the sections of multi-axis rotary change nothing."""
    size, base = keys.size("rope.dimension_count", head_size), keys.positive("rope.freq_base", 10_000.0)
    keys.require("rope.scaling.type", "none", "linear", "yarn")
    kind = keys.gguf.text(keys.whole("rope.scaling.type"), "linear")
    if kind == "none" or not keys.gguf.number(keys.whole("rope.scaling.factor"), 0.0):
        return Rotary(size, base)
    slowing = keys.positive("rope.scaling.factor")
    if kind == "linear":
        return Rotary(size, base, slowing)
    keys.require("rope.scaling.yarn_log_multiplier", 0)
    keys.require("rope.scaling.yarn_ext_factor", 1, -1)
    if base == 1:
        raise keys.gguf.error(f"YaRN needs a {keys.whole('rope.freq_base')} other than 1")
    yarn = Yarn(
        keys.size("rope.scaling.original_context_length", keys.size("context_length")),
        keys.positive("rope.scaling.yarn_beta_fast", 32.0),
        keys.positive("rope.scaling.yarn_beta_slow", 1.0),
    )
    return Rotary(size, base, slowing, yarn, 1 + 0.1 * math.log(max(slowing, 1)))
