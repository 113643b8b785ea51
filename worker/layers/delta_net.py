"""Gated delta nets: linear attention with a matrix of state for each head. `operations.h` has the rule."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf

from haloq.native import DELTA_CHUNK, Tensor, delta_state_width
from haloq.worker.files.layouts.base import TensorSpec
from haloq.worker.layers.convolution import Convolution
from haloq.worker.layers.layer import Layer, Transform, specs
from haloq.worker.layers.state_map import Held, Matrices, Ring
from haloq.worker.layers.step import Step


@dataclass(frozen=True, kw_only=True)
class _DeltaRule(Transform):
    width: int
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    least_log_decay: float = 0.0  # 0 for no bound

    @property
    @abstractmethod
    def convolution(self) -> Convolution: ...

    @property
    @abstractmethod
    def decay_width(self) -> int: ...

    def parts(self) -> tuple[Layer | None, ...]:
        return (self.convolution,)

    def tensors(self) -> Iterator[TensorSpec]:
        yield from specs({"ssm_beta": (self.width, self.heads), "ssm_dt.bias": (self.decay_width,)})
        yield TensorSpec("ssm_a", (self.heads,), bare=True)
        yield TensorSpec("ssm_norm", (self.value_size,))

    def state(self, packed: bool) -> Mapping[str, Held]:
        """It is F32 even where other state is packed, since a rounding would last for the whole sequence."""
        return {
            "matrices": Matrices(self.heads, delta_state_width(self.key_size, self.value_size)),
            "chunk keys": Ring(DELTA_CHUNK, self._keys),
            "chunk decays": Ring(DELTA_CHUNK, self.decay_width),
        }

    def faults(self) -> Iterator[str]:
        if self.heads % self.key_heads:
            yield f"the delta net's {self.heads} value heads cannot share {self.key_heads} key heads evenly"
        if self.least_log_decay > 0:
            yield f"the delta net's least log decay must be negative, not {self.least_log_decay}"

    def _recall(self, step: Step, projected: Tensor, strengths: Tensor, decays: Tensor) -> Tensor:
        """From queries, keys and values side by side to the normed heads."""
        mixed, heads, w = self.convolution(step, projected), step.take(self._values), step.weights
        queries, keys = mixed.columns(0, self._keys), mixed.columns(self._keys, 2 * self._keys)
        step.backend.delta_net(
            *(heads, queries, keys, mixed.columns(2 * self._keys, mixed.width), strengths, decays),
            *(w["ssm_dt.bias"], w["ssm_a"], step.positions()),
            *(step.pages("chunk keys"), step.pages("chunk decays"), step.pages("matrices")),
            *(step.first_entry("matrices"), self.key_size, self.least_log_decay),
        )
        step.keep_recent("chunk keys", keys, DELTA_CHUNK)
        step.keep_recent("chunk decays", decays, DELTA_CHUNK)
        return step.norm_heads(heads, heads, "ssm_norm", self.heads)

    @property
    def _keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def _values(self) -> int:
        return self.heads * self.value_size


@dataclass(frozen=True, kw_only=True)
class DeltaNet(_DeltaRule):
    """Qwen's: one decay for each head."""

    sigmoid_gate: bool = False  # on the output, in place of SiLU

    @property
    def convolution(self) -> Convolution:
        return Convolution(("ssm_conv1d",), (self.taps, 2 * self._keys + self._values))

    @property
    def decay_width(self) -> int:
        return self.heads

    def tensors(self) -> Iterator[TensorSpec]:
        yield from super().tensors()
        yield from specs(
            {
                "attn_qkv": (self.width, 2 * self._keys + self._values),
                "attn_gate": (self.width, self._values),
                "ssm_alpha": (self.width, self.heads),
                "ssm_out": (self._values, self.width),
            }
        )

    def merges(self) -> Mapping[str, tuple[str, ...]]:
        return {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}

    def __call__(self, step: Step, out: Tensor, x: Tensor) -> None:
        projected, gates, strengths, decays = step.project_all(
            x, "attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"
        )
        heads = self._recall(step, projected, strengths, decays)
        if self.sigmoid_gate:
            step.backend.sigmoid_gate(heads, gates)
        else:
            step.backend.swiglu(gates, gates, heads, inf)
        step.backend.matmul(out, heads if self.sigmoid_gate else gates, step.weights["ssm_out"])


@dataclass(frozen=True, kw_only=True)
class KimiDeltaNet(_DeltaRule):
    """KDA: a decay for each channel of a key. Decays and output gates are of low rank."""

    @property
    def convolution(self) -> Convolution:
        return Convolution(tuple(f"ssm_conv1d_{part}" for part in "qkv"), (self.taps, 1, self._keys))

    @property
    def decay_width(self) -> int:
        return self._keys

    def tensors(self) -> Iterator[TensorSpec]:
        yield from super().tensors()
        yield from specs({f"attn_{part}": (self.width, self._keys) for part in "qkv"})
        for part in "fg":
            yield TensorSpec(f"ssm_{part}_a", (self.width, self.key_size))
            yield TensorSpec(f"ssm_{part}_b", (self.key_size, self._keys))
        yield TensorSpec("attn_output", (self._values, self.width))

    def merges(self) -> Mapping[str, tuple[str, ...]]:
        return {"attn_qkv": ("attn_q", "attn_k", "attn_v")}

    def __call__(self, step: Step, out: Tensor, x: Tensor) -> None:
        projected = step.take(3 * self._keys)
        thirds = [projected.columns(index * self._keys, (index + 1) * self._keys) for index in range(3)]
        step.backend.matmuls(thirds, x, [step.weights[f"attn_{part}"] for part in "qkv"])
        strengths, decays, gates = step.project_all(x, "ssm_beta", "ssm_f_a", "ssm_g_a")
        heads = self._recall(step, projected, strengths, step.project(decays, "ssm_f_b"))
        step.backend.sigmoid_gate(heads, step.project(gates, "ssm_g_b"))
        step.backend.matmul(out, heads, step.weights["attn_output"])
