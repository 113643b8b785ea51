"""Measures the scratch that layers take, by running them on one row with nothing behind its tensors."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

from haloq.native import Backend, Pages, Tensor, Type, row_bytes
from haloq.worker.files.layouts.base import TensorSpec
from haloq.worker.layers.batch import Input
from haloq.worker.layers.scratch import aligned
from haloq.worker.layers.step import Step


@dataclass(frozen=True)
class _Shape:
    rows: int
    width: int

    def slice(self, start: int, stop: int) -> "_Shape":
        return _Shape(stop - start, self.width)

    def columns(self, start: int, stop: int) -> "_Shape":
        return _Shape(self.rows, stop - start)

    def reshape(self, width: int) -> "_Shape":
        return _Shape(self.rows * self.width // width, width)


class _Idle:
    def __getattr__(self, operation: str) -> Any:
        return lambda *operands: None


class _Weights(dict[str, Tensor]):
    def __missing__(self, derived: str) -> Tensor:
        return cast(Tensor, _Shape(0, 0))


class DryStep(Step):
    """`peak_bytes` is for a tile of `rows` rows."""

    def __init__(self, tensors: Iterable[TensorSpec], rows: int) -> None:
        self.backend, self.epsilon = cast(Backend, _Idle()), 0.0
        self.weights = _Weights(
            {spec.name: cast(Tensor, _Shape(math.prod(spec.shape[1:]), spec.shape[0])) for spec in tensors}
        )
        self._rows, self._used_bytes, self.peak_bytes = rows, 0, 0

    def take(self, width: int, type: Type = Type.F32) -> Tensor:
        self._used_bytes += aligned(self._rows * row_bytes(type, width))
        self.peak_bytes = max(self.peak_bytes, self._used_bytes)
        return cast(Tensor, _Shape(1, width))

    @contextmanager
    def scope(self) -> Iterator[None]:
        before = self._used_bytes
        yield
        self._used_bytes = before

    def input(self, function: Input, width: int = 1) -> Tensor:
        return self.take(width)

    def pages(self, name: str) -> Pages:
        """The tables are part of every model's common scratch."""
        return cast(Pages, None)

    def first_entry(self, name: str) -> int:
        return 0

    def project_all(self, x: Tensor, *names: str) -> list[Tensor]:
        return [self.project(x, name) for name in names]

    def route(self, logits: Tensor, biases: Tensor | None) -> None:
        pass

    def ngram_rows(self, out: Tensor) -> None:
        self.take(out.width)  # as stored, they are no larger

    def oversee(self, blocks: Tensor) -> None:
        pass
