"""DeepSeek's rotary positions, which turn the last values of a head."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend, Tensor, rotary_angles
from haloq.worker.files.layouts import DeepseekLayout
from haloq.worker.layers.batch import ByPosition, Tile
from haloq.worker.layers.model import Model
from haloq.worker.models.deepseek.groups import Groups, groups_of


class Rotation(NamedTuple):
    """By each row's position, in place."""

    backend: Backend
    angles: Tensor

    def apply(self, x: Tensor, head_size: int) -> Tensor:
        self.backend.rotate(x, self.angles, head_size, head_size - self.angles.width, False)
        return x

    def undo(self, x: Tensor, head_size: int) -> None:
        self.backend.rotate(x, self.angles, head_size, head_size - self.angles.width, True)


@dataclass(frozen=True, eq=False)
class _Angles(ByPosition):
    frequencies: NDArray[np.float32]

    def at(self, positions: NDArray[np.int32]) -> NDArray[np.float32]:
        return rotary_angles(positions, self.frequencies)


@dataclass(frozen=True)
class _GroupAngles:
    """A group has the position of its first token."""

    angles: _Angles
    groups: Groups

    def __call__(self, tile: Tile) -> NDArray[np.float32]:
        return self.angles.at(tile.positions[self.groups.rows(tile)] + 1 - self.groups.ratio)


class Rotary:
    def __init__(self, model: Model[DeepseekLayout]) -> None:
        self._model, self._ratios = model, model.layout.ratios
        self._angles = {each: _Angles(frequencies(model.layout, each)) for each in (False, True)}

    def of(self, layer: int, tile: Tile) -> Rotation:
        return Rotation(self._model.backend, self._model.input(tile, self._angles[self._ratios[layer] > 0]))

    def of_groups(self, layer: int, tile: Tile) -> Rotation:
        if self._ratios[layer] == 1:
            return self.of(layer, tile)
        angles = _GroupAngles(self._angles[True], groups_of(self._ratios[layer]))
        return Rotation(self._model.backend, self._model.input(tile, angles))


def frequencies(layout: DeepseekLayout, compressed: bool) -> NDArray[np.float32]:
    """Layers with global entries use YaRN at every context length, with no correction of the amplitude."""
    size, base = layout.rope_size, layout.compressed_rope_base if compressed else layout.rope_base
    plain = np.array([base ** (-index / size) for index in range(0, size, 2)])
    if not compressed:
        return plain.astype(np.float32)

    def pair_that_turns(times: float) -> float:
        return size * math.log(layout.yarn_original_context / (2 * math.pi * times)) / (2 * math.log(base))

    low = max(math.floor(pair_that_turns(layout.yarn_beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(layout.yarn_beta_slow)), size - 1)
    slowed = ((np.arange(size // 2) - low) / max(high - low, 0.001)).clip(0, 1)
    return np.asarray(plain * (1 - slowed + slowed / layout.yarn_factor), np.float32)
