"""Cases that together run every kernel, at sizes that fill no tile."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from haloq.native import Backend, CpuBackend, Scoring, Type
from haloq.worker.devices.check import recurrent_cases, row_cases, sample_cases, state_cases
from haloq.worker.devices.check.operands import Operands
from haloq.worker.devices.check.row_cases import Rows
from haloq.worker.files import tensor_types

WEIGHT_TYPES = tuple(Type[name] for name in tensor_types.WEIGHT_TYPES)
PACKED_TYPES = (Type.E4M3_32, Type.E2M1_16, Type.E2M1_32, Type.E4M3_TAIL)

# Of a row's largest value. F16 has 11 bits, and an expert rounds four times in a row.
F32_TOLERANCE = 2e-5
F16_TOLERANCE = 4e-3
_ROUNDING = (
    row_cases.matmul,
    row_cases.matmuls,
    row_cases.chained_rows,
    row_cases.experts,
    state_cases.attention,
    state_cases.sparse_attention,
)


@dataclass(frozen=True)
class Case:
    function: Callable[..., Rows]
    arguments: tuple[Any, ...]
    exact: bool = False

    @property
    def name(self) -> str:
        def spell(value: Any) -> str:
            return (
                "+".join(map(spell, value))
                if isinstance(value, tuple)
                else getattr(value, "name", str(value))
            )

        return " ".join([self.function.__name__, *map(spell, self.arguments), *["exact"] * self.exact])

    @property
    def tolerance(self) -> float:
        return F16_TOLERANCE if self.function in _ROUNDING and not self.exact else F32_TOLERANCE

    def run(self, backend: Backend, keep: slice = slice(None), seed: int = 0) -> Rows:
        return self.function(Operands(backend, keep, seed), *self.arguments)

    def error(self, backend: Backend, seed: int = 0) -> float:
        """The worst against the CPU's exact arithmetic. Infinite for a NaN, or a wrong byte or index."""
        found, expected = self.run(backend, seed=seed), self.run(CpuBackend(1, exact=True), seed=seed)
        if expected.dtype.kind != "f":
            return 0.0 if np.array_equal(found, expected) else float("inf")
        if not np.isfinite(found).all():
            return float("inf")
        sizes = np.abs(expected).max(axis=1).astype(float)
        return float((np.abs(found - expected).max(axis=1) / np.maximum(sizes, 1e-300)).max())


def all_cases() -> list[Case]:
    cases = [Case(function, tuple(rest)) for function, *rest in (*_one_form(), *_two_forms(), *_wide_tiles())]
    return cases + [Case(function, tuple(rest), exact=True) for function, *rest in _two_forms()]


def _one_form() -> Iterator[tuple[Any, ...]]:
    yield row_cases.copy_and_zero, 67, 4111
    yield from ((row_cases.gather, type, 5, 1280) for type in (*WEIGHT_TYPES, *PACKED_TYPES))
    yield from ((row_cases.pack, type, 19, 192) for type in (Type.F32, Type.BF16, *PACKED_TYPES))
    for function in (row_cases.scale_and_add, row_cases.rms_norm, row_cases.swiglu, row_cases.add_experts):
        yield function, 5, 1101
    yield row_cases.group_pairs, 300, 7, 3
    yield row_cases.group_pairs, 5, 45, 6
    yield from ((state_cases.store_entries, type, 7, 192) for type in (Type.BF16, Type.E2M1_16))
    yield from ((state_cases.extend_recent, type, 6, 5, 576) for type in (Type.F32, Type.E4M3_32))
    yield row_cases.layer_norm, 5, 1101
    yield row_cases.gelu, 5, 1101
    yield row_cases.rotate, 5, 35
    yield row_cases.route, Scoring.SQRT_SOFTPLUS, 7, 384, 6
    yield row_cases.route, Scoring.SOFTMAX, 7, 13, 8
    yield row_cases.route, Scoring.SIGMOID, 7, 288, 8
    yield row_cases.pool, 5, 1101, 2, False
    yield row_cases.pool, 5, 70, 4, True
    yield row_cases.stream_weights, Type.F16, 5, 24, 301
    yield row_cases.stream_weights, Type.F16, 11, 24, 576, True
    yield row_cases.stream_weights, Type.F16, 67, 24, 264, True
    yield row_cases.stream_weights, Type.Q8_0, 5, 4, 72
    yield row_cases.streams, 5, 1101
    yield row_cases.engram_gate, 5, 300
    yield sample_cases.sample, 2501
    yield recurrent_cases.norm_heads, 5, 3, 150, 35
    yield recurrent_cases.norm_heads, 5, 2, 301, 0
    yield recurrent_cases.gated_streams, 5, 3, 1101
    yield recurrent_cases.expand_blocks, 5, 301, 4, 3
    yield recurrent_cases.convolve, 5, 1101, 4, 3
    yield from ((recurrent_cases.pool_recent, 5, 37, 4, gated) for gated in (False, True))
    yield recurrent_cases.delta_net, 5, 1, 128, 72, 0
    yield recurrent_cases.delta_net, 5, 2, 37, 8, -5


def _two_forms() -> Iterator[tuple[Any, ...]]:
    """Those whose fast and exact kernels differ."""
    for type in WEIGHT_TYPES:
        yield row_cases.matmul, type, 21, 75, _ragged_width(type)
    yield row_cases.matmul, Type.F16, 5, 19, 203
    yield row_cases.matmul, Type.Q8_0, 21, 75, 896
    yield row_cases.matmuls, (Type.F32, Type.Q8_0, Type.Q8_0, Type.Q4_0), 21, 384
    yield row_cases.matmul, Type.Q8_0, 21, 75, 96, 3
    yield row_cases.chained_rows, 5, 1120
    yield row_cases.experts, (Type.IQ2_XXS, Type.IQ2_XXS, Type.Q2_K), 5, 3, 256, 512
    yield row_cases.experts, (Type.Q8_0, Type.F16, Type.F32), 19, 4, 96, 37
    yield state_cases.attention, Type.F16, 13, 6, 2, 48
    yield state_cases.attention, Type.F16, 23, 1, 1, 128
    yield state_cases.attention, Type.F16, 19, 4, 2, 64, 10
    yield state_cases.attention, Type.F16, 5, 3, 1, 256, 5
    yield state_cases.attention, Type.F32, 5, 2, 1, 80
    yield state_cases.sparse_attention, Type.E4M3_32, Type.E2M1_16, 5, 3, 512, 37
    yield state_cases.sparse_attention, Type.E4M3_TAIL, Type.E4M3_TAIL, 5, 5, 192
    yield state_cases.sparse_attention, Type.F32, Type.BF16, 5, 4, 128, 16
    yield state_cases.sparse_attention, Type.E2M1_32, None, 5, 19, 64
    yield from ((state_cases.rounded_attention, 5, 3, width) for width in (512, 192))
    yield state_cases.select, Type.E2M1_32, 19, 5, 128, 3, 21
    yield state_cases.select, Type.F32, 5, 19, 48, 11, 270


def _wide_tiles() -> Iterator[tuple[Any, ...]]:
    """One kernel serves all the types that have no unpacker of their own."""
    for name in ("F32", "F16", "BF16", "Q2_K", "Q4_K", "Q6_K", "IQ2_XXS", "Q5_K", "MXFP4"):
        yield row_cases.matmul, Type[name], 149, 901, _ragged_width(Type[name])
    yield row_cases.matmul, Type.Q8_0, 149, 901, 384
    yield row_cases.experts, (Type.IQ2_XXS, Type.IQ2_XXS, Type.Q2_K), 133, 8, 256, 256
    yield state_cases.sparse_attention, Type.E4M3_32, Type.E2M1_16, 5, 67, 512, 37
    yield state_cases.sparse_attention, Type.E4M3_32, Type.E2M1_16, 137, 1, 512, 5


def _ragged_width(type: Type) -> int:
    return 512 if tensor_types.TENSOR_TYPES[type.name].block_values > 32 else 352
