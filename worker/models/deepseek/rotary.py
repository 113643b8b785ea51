"""DeepSeek's rotary positions, which turn the last values of a head."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend, Tensor, rotary_angles
from haloq.worker.files.layouts import DeepseekLayout
from haloq.worker.layers.batch import Tile
from haloq.worker.layers.scratch import Scratch


class Rotation(NamedTuple):
    """By each row's position, in place."""

    backend: Backend
    angles: Tensor

    def apply(self, x: Tensor, head_size: int) -> Tensor:
        self.backend.rotate(x, self.angles, head_size, head_size - self.angles.width, False)
        return x

    def undo(self, x: Tensor, head_size: int) -> None:
        self.backend.rotate(x, self.angles, head_size, head_size - self.angles.width, True)


class Rotary:
    def __init__(self, layout: DeepseekLayout, backend: Backend, scratch: Scratch) -> None:
        self._ratios, self._backend, self._scratch = layout.ratios, backend, scratch
        self._frequencies = {compressed: frequencies(layout, compressed) for compressed in (False, True)}

    def of(self, layer: int, tile: Tile) -> Rotation:
        return self._at(layer, tile.positions)

    def of_groups(self, layer: int, tile: Tile) -> Rotation:
        """For the groups that the tile completes. A group has the position of its first token."""
        ends, ratio = tile.positions + 1, self._ratios[layer]
        return self._at(layer, ends[ends % ratio == 0] - ratio)

    def _at(self, layer: int, positions: NDArray[np.int32]) -> Rotation:
        angles = rotary_angles(positions, self._frequencies[self._ratios[layer] > 0])
        return Rotation(self._backend, self._scratch.put(angles))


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
