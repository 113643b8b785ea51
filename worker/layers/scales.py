"""Matrices that come with a factor of their own, as NVFP4's do. Files without any pay nothing."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.native import Backend, Tensor
from haloq.worker.errors import ModelError
from haloq.worker.files.layouts import Layout
from haloq.worker.files.layouts.base import ExpertTensors
from haloq.worker.files.values import read_scales
from haloq.worker.layers.scratch import Scratch


class ScalingBackend:
    """Multiplies whatever is made from a dense matrix by that matrix's factor."""

    def __init__(self, backend: Backend, factors: Mapping[int, float]) -> None:
        """`factors` go by the matrices' addresses."""
        self._backend, self._factors = backend, factors

    def __getattr__(self, operation: str) -> Any:
        return getattr(self._backend, operation)

    def matmul(self, out: Tensor, x: Tensor, weight: Tensor) -> None:
        self._backend.matmul(out, x, weight)
        self._scale(out, weight)

    def matmuls(self, outs: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor]) -> None:
        self._backend.matmuls(outs, x, weights)
        for out, weight in zip(outs, weights, strict=True):
            self._scale(out, weight)

    def gather(self, out: Tensor, table: Tensor, ids: Tensor | None) -> None:
        self._backend.gather(out, table, ids)
        self._scale(out, table)

    def _scale(self, out: Tensor, weight: Tensor) -> None:
        if weight.address in self._factors:
            self._backend.scale(out, self._factors[weight.address])


class ExpertScales(NamedTuple):
    """Each choice of an expert gets its own copy of the row, times the gate's factor.

    The other two factors act linearly, so they go into the choice's weight. The operations that multiply row
    by row take the logit of a factor, so each is held as that of its share of a bound.
    """

    logits: Tensor  # for each expert, of the row's factor and of the weight's
    bounds: tuple[float, float]

    def apply(self, backend: Backend, scratch: Scratch, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Changes `weights`, and returns a row for each choice."""
        rows, gates = scratch.take(x.rows, ids.width * x.width), scratch.take(x.rows, ids.width)
        backend.gather(gates.reshape(1), self.logits.columns(0, 1), ids.reshape(1))
        backend.zero(rows)
        backend.inject_streams(rows, x, gates, self.bounds[0])
        backend.gather(gates.reshape(1), self.logits.columns(1, 2), ids.reshape(1))
        backend.sigmoid_gate(weights, gates)
        backend.scale(weights, self.bounds[1])
        return rows.reshape(x.width)


def has_scales(experts: ExpertTensors) -> bool:
    return any(tensor.scale for tensor in experts)


def expert_scales_width(layout: Layout) -> int:
    """The F32 values that `ExpertScales.apply` takes for each row."""
    return layout.experts_used * (layout.width + 1) * any(map(has_scales, layout.experts.values()))


def read_expert_scales(
    experts: ExpertTensors, limit: float
) -> tuple[NDArray[np.float32], tuple[float, float]]:
    gate, up, down = (read_scales(tensor).astype(np.float64) for tensor in experts)
    if limit < np.inf and not np.allclose(gate, up, rtol=1e-6, atol=0):
        raise ModelError(
            f"{experts.up.path}: the scales of {experts.up.name} differ from those of {experts.gate.name}, "
            "which haloq does not implement in a model that clamps its SwiGLU."
        )
    factors = np.stack([gate, up * down / gate], axis=1)
    bounds = 2 * factors.max(axis=0)
    return np.log(factors / (bounds - factors)).astype(np.float32), (float(bounds[0]), float(bounds[1]))
