"""What every layer declares: its tensors, its state, and the sizes that it cannot take."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.native import Tensor
from haloq.worker.files.layouts.base import TensorSpec
from haloq.worker.layers.state_map import Held
from haloq.worker.layers.step import Step

Floats = NDArray[np.float32]


class Layer:
    """A frozen description. Names are those within a block, and weights and state come with each `Step`."""

    def parts(self) -> "tuple[Layer | None, ...]":
        """The layers that it is made of. They declare their own tensors and state."""
        return ()

    def tensors(self) -> Iterator[TensorSpec]:
        yield from ()

    def merges(self) -> Mapping[str, tuple[str, ...]]:
        """Matrices that a file may hold in place of several of `tensors`, one's rows after another's."""
        return {}

    def derive(self, read: Callable[[str], Floats]) -> Mapping[str, Floats]:
        """The weights that are made at load from tensors of the role `DERIVED`, and are no larger."""
        return {}

    def constants(self) -> Mapping[str, Floats]:
        """Small weights that no file holds. All blocks share them by name."""
        return {}

    def check(self) -> None:
        """At load, refuses values that the header could not show to be wrong."""

    def state(self, packed: bool) -> Mapping[str, Held]:
        return {}

    def faults(self) -> Iterator[str]:
        yield from ()

    def walk(self) -> "Iterator[Layer]":
        yield self
        for part in self.parts():
            yield from part.walk() if part else ()


class Transform(Layer, ABC):
    """Attention, a delta net or a feed-forward layer."""

    @abstractmethod
    def __call__(self, step: Step, out: Tensor, x: Tensor) -> None: ...

    def remember(self, step: Step, x: Tensor) -> None:
        """Brings the rows into the state, where nobody needs their output."""
        self(step, step.take(x.width), x)


class Residual(NamedTuple):
    """What each token takes from block to block."""

    streams: Tensor
    shares: Tensor  # what a connection works out as it reads, for its write


class Reader(Layer, ABC):
    @abstractmethod
    def read(self, step: Step, x: Tensor, residual: Residual) -> None:
        """Makes a transform's input."""

    def peek(self, step: Step, x: Tensor, residual: Residual) -> None:
        """The same, where nothing will be written back."""
        self.read(step, x, residual)


class Connection(Reader):
    """How a transform reads the residual streams, and writes back to them."""

    @property
    def shares(self) -> int:
        return 0

    @abstractmethod
    def write(self, step: Step, residual: Residual, y: Tensor) -> None: ...


def specs(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[TensorSpec]:
    return (TensorSpec(name, shape) for name, shape in shapes.items())
