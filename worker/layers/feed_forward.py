"""SwiGLU feed-forward layers, dense and routed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf

import numpy as np
from numpy.typing import NDArray

from haloq.native import Scoring, Tensor
from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import TensorInfo, read_tensor_bytes
from haloq.worker.files.layouts.base import Role, TensorSpec
from haloq.worker.layers.batch import Tile
from haloq.worker.layers.layer import Layer, Transform, specs
from haloq.worker.layers.step import Step


@dataclass(frozen=True)
class FeedForward(Transform):
    width: int
    hidden_width: int
    limit: float = inf  # clamps the gate and the up values
    ending: str = ""  # of its tensors' names

    def tensors(self) -> Iterator[TensorSpec]:
        inwards, outwards = (self.width, self.hidden_width), (self.hidden_width, self.width)
        yield from specs(dict(zip(self._names, (inwards, inwards, outwards), strict=True)))

    def __call__(self, step: Step, out: Tensor, x: Tensor) -> None:
        self.finish(step, out, *step.project_all(x, *self._names[:2]))

    def finish(self, step: Step, out: Tensor, gate: Tensor, up: Tensor) -> None:
        step.backend.swiglu(gate, gate, up, self.limit)
        step.backend.matmul(out, gate, step.weights[self._names[2]])

    @property
    def _names(self) -> list[str]:
        return [f"ffn_{part}{self.ending}" for part in ("gate", "up", "down")]


@dataclass(frozen=True)
class SharedExpert(FeedForward):
    ending: str = "_shexp"
    gated: bool = False  # by one sigmoid for each token

    def tensors(self) -> Iterator[TensorSpec]:
        yield from super().tensors()
        if self.gated:
            yield TensorSpec("ffn_gate_inp_shexp", (self.width, 1))

    def __call__(self, step: Step, out: Tensor, x: Tensor) -> None:
        super().__call__(step, out, x)
        if self.gated:
            step.backend.sigmoid_gate(out, step.project(x, "ffn_gate_inp_shexp"))


@dataclass(frozen=True, kw_only=True)
class Experts(Transform):
    """A call routes the rows and starts `out`. The stack adds the routed experts, a whole pass at once."""

    width: int
    hidden_width: int
    count: int
    used: int
    scoring: Scoring = Scoring.SOFTMAX
    factor: float = 1.0  # the sum of a token's weights
    biased: bool = False  # the choice, but not the weights
    limit: float = inf
    shared: SharedExpert | None = None

    def parts(self) -> tuple[Layer | None, ...]:
        return (self.shared,)

    def tensors(self) -> Iterator[TensorSpec]:
        yield TensorSpec("ffn_gate_inp", (self.width, self.count))
        if self.biased:
            yield TensorSpec("exp_probs_b.bias", (self.count,))
        for spec in FeedForward(self.width, self.hidden_width, ending="_exps").tensors():
            yield TensorSpec(spec.name, (*spec.shape, self.count), Role.EXPERTS)

    def merges(self) -> Mapping[str, tuple[str, ...]]:
        return {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}

    def __call__(self, step: Step, out: Tensor, x: Tensor) -> None:
        step.route(step.project(x, "ffn_gate_inp"), step.weights["exp_probs_b.bias"] if self.biased else None)
        if self.shared:
            self.shared(step, out, x)
        else:
            step.backend.zero(out)


@dataclass(frozen=True, eq=False)
class ExpertsByToken(Layer):
    """An `Input`: each token's experts, from a table."""

    info: TensorInfo
    count: int

    def __call__(self, tile: Tile) -> NDArray[np.int32]:
        return self._table[tile.tokens]

    def check(self) -> None:
        if self._table.min() < 0 or self._table.max() >= self.count:
            name = self.info.name.removesuffix(".weight")
            raise ModelError(f"the tensor {name} names an expert that the model does not have")

    @cached_property
    def _table(self) -> NDArray[np.int32]:
        return np.sort(np.frombuffer(read_tensor_bytes(self.info), np.int32).reshape(-1, self.info.shape[0]))


@dataclass(frozen=True, kw_only=True)
class JoinedExperts(Experts):
    """DeepSeek's. The router and the shared expert begin in one product."""

    shared: SharedExpert
    by_token: ExpertsByToken | None = None  # then the router only weighs them

    def parts(self) -> tuple[Layer | None, ...]:
        return self.shared, self.by_token

    def __call__(self, step: Step, out: Tensor, x: Tensor) -> None:
        logits, gate, up = step.project_all(x, "ffn_gate_inp", "ffn_gate_shexp", "ffn_up_shexp")
        if self.by_token:
            step.route_to(step.input(self.by_token, self.used), logits)
        else:
            step.route(logits, step.weights["exp_probs_b.bias"], step.weights.get("exp_probs_b_vl.bias"))
        self.shared.finish(step, out, gate, up)
