"""DeepSeek's rotary positions, which turn the last values of a head."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend, Tensor
from haloq.worker.files.layouts import DeepseekLayout
from haloq.worker.layers.batch import Tile
from haloq.worker.layers.model import Model
from haloq.worker.layers.rotary import Rotary, Yarn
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


@dataclass(frozen=True)
class _GroupAngles:
    """A group has the position of its first token."""

    angles: Rotary
    groups: Groups

    def __call__(self, tile: Tile) -> NDArray[np.float32]:
        return self.angles.at(tile.positions[self.groups.rows(tile)] + 1 - self.groups.ratio)


class Rotations:
    def __init__(self, model: Model[DeepseekLayout]) -> None:
        self._model, self._ratios = model, model.layout.ratios
        self._angles = {each: rotary_of(model.layout, each) for each in (False, True)}

    def of(self, layer: int, tile: Tile) -> Rotation:
        return Rotation(self._model.backend, self._model.input(tile, self._angles[self._ratios[layer] > 0]))

    def of_groups(self, layer: int, tile: Tile) -> Rotation:
        if self._ratios[layer] == 1:
            return self.of(layer, tile)
        angles = _GroupAngles(self._angles[True], groups_of(self._ratios[layer]))
        return Rotation(self._model.backend, self._model.input(tile, angles))


def rotary_of(layout: DeepseekLayout, compressed: bool) -> Rotary:
    """Layers with global entries use YaRN at every context length, with no correction of the amplitude."""
    if not compressed:
        return Rotary(layout.rope_size, layout.rope_base)
    yarn = Yarn(layout.yarn_original_context, layout.yarn_beta_fast, layout.yarn_beta_slow)
    return Rotary(layout.rope_size, layout.compressed_rope_base, layout.yarn_factor, yarn)
