"""A causal convolution over each channel's last few positions, followed by SiLU."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from haloq.native import Tensor
from haloq.worker.files.layouts.base import Role, TensorSpec
from haloq.worker.layers.layer import Floats, Layer
from haloq.worker.layers.state_map import Held, Ring
from haloq.worker.layers.step import Step


@dataclass(frozen=True)
class Convolution(Layer):
    names: tuple[str, ...]  # of its tensors, each of which has the next channels
    shape: tuple[int, ...]  # of each: the taps first and the channels last
    dilation: int = 1

    def tensors(self) -> Iterator[TensorSpec]:
        return (TensorSpec(name, self.shape, Role.DERIVED) for name in self.names)

    def derive(self, read: Callable[[str], Floats]) -> Mapping[str, Floats]:
        return {self._name: np.vstack([read(name).reshape(-1, self.shape[0]) for name in self.names]).T}

    def state(self, packed: bool) -> Mapping[str, Held]:
        return {self._name: Ring(self._reach, len(self.names) * self.shape[-1])}

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        out, taps = step.take(x.width), step.weights[self._name]
        step.backend.convolve(out, x, taps, step.positions(), step.pages(self._name), self.dilation)
        step.keep_recent(self._name, x, self._reach)
        return out

    @property
    def _name(self) -> str:
        return f"{self.names[0]} taps"

    @property
    def _reach(self) -> int:
        return max((self.shape[0] - 1) * self.dilation, 1)
