"""Measures the scratch that layers take, by running them on one row with nothing behind its tensors."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

from haloq.native import Backend, Pages, Tensor, Type, row_bytes
from haloq.worker.layers.batch import Input
from haloq.worker.layers.ngram_tables import NgramTable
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

    def view(self, type: Type, rows: int, width: int) -> "_Shape":
        return _Shape(rows, width)


class _Idle:
    def __getattr__(self, operation: str) -> Any:
        return lambda *operands: None


class _Weights(dict[str, Tensor]):
    def __missing__(self, derived: str) -> Tensor:
        return cast(Tensor, _Shape(0, 0))


class DryStep(Step):
    """`peak_bytes` is for a tile of so many rows and sequences. `shapes` are those of a block's tensors."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], packed: bool, rows: int, sequences: int
    ) -> None:
        self.backend, self.epsilon, self.packed = cast(Backend, _Idle()), 0.0, packed
        self.weights = _Weights(
            {name: cast(Tensor, _Shape(math.prod(shape[1:]), shape[0])) for name, shape in shapes.items()}
        )
        self._rows, self._sequences, self._used_bytes, self.peak_bytes = rows, min(sequences, rows), 0, 0

    def given(self, width: int) -> Tensor:
        """The tile's part of a tensor that spans the pass."""
        return cast(Tensor, _Shape(1, width))

    def take(self, width: int, type: Type = Type.F32, more: int = 0) -> Tensor:
        self._count(self._rows + more * self._sequences, width, type)
        return self.given(width)

    def take_like(self, x: Tensor, width: int, type: Type = Type.F32) -> Tensor:
        self._count(self._rows * x.rows, width, type)
        return cast(Tensor, _Shape(x.rows, width))

    @contextmanager
    def scope(self) -> Iterator[None]:
        before = self._used_bytes
        yield
        self._used_bytes = before

    def input(self, function: Input, width: int = 1) -> Tensor:
        return self.take(width)

    def pages(self, name: str, owners: Input | None = None) -> Pages:
        """Counts the starts and the owners. The tables are part of every model's common scratch."""
        for _ in range(3 if owners else 2):
            self._count(self._rows + 1, 1)
        return cast(Pages, None)

    def first_entry(self, name: str) -> int:
        return 0

    def project_all(self, x: Tensor, *names: str) -> list[Tensor]:
        return [self.project(x, name) for name in names]

    def route(self, logits: Tensor, biases: Tensor | None, image_biases: Tensor | None = None) -> None:
        if image_biases:
            self._count(2, image_biases.width)
            self.take(1)

    def route_to(self, experts: Tensor, logits: Tensor) -> None:
        pass

    def ngram_rows(self, table: NgramTable) -> Tensor:
        self.take(table.heads * table.row_width)  # as stored, they are no larger
        return self.take(table.heads * table.row_width)

    def oversee(self, blocks: Tensor) -> None:
        pass

    def _count(self, rows: int, width: int, type: Type = Type.F32) -> None:
        self._used_bytes += aligned(rows * row_bytes(type, width))
        self.peak_bytes = max(self.peak_bytes, self._used_bytes)
