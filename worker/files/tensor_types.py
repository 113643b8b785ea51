"""The number formats of GGUF tensors. The `gguf` package has this table too, but is slow to import."""

import math
from typing import NamedTuple

from haloq.native import Type


class TensorType(NamedTuple):
    id: int
    block_values: int
    block_bytes: int


# All that ggml defines, so that a tensor of a type which haloq lacks can be skipped, or refused by name.
TENSOR_TYPES = {
    "F32": TensorType(0, 1, 4),
    "F16": TensorType(1, 1, 2),
    "Q4_0": TensorType(2, 32, 18),
    "Q4_1": TensorType(3, 32, 20),
    "Q5_0": TensorType(6, 32, 22),
    "Q5_1": TensorType(7, 32, 24),
    "Q8_0": TensorType(8, 32, 34),
    "Q8_1": TensorType(9, 32, 36),
    "Q2_K": TensorType(10, 256, 84),
    "Q3_K": TensorType(11, 256, 110),
    "Q4_K": TensorType(12, 256, 144),
    "Q5_K": TensorType(13, 256, 176),
    "Q6_K": TensorType(14, 256, 210),
    "Q8_K": TensorType(15, 256, 292),
    "IQ2_XXS": TensorType(16, 256, 66),
    "IQ2_XS": TensorType(17, 256, 74),
    "IQ3_XXS": TensorType(18, 256, 98),
    "IQ1_S": TensorType(19, 256, 50),
    "IQ4_NL": TensorType(20, 32, 18),
    "IQ3_S": TensorType(21, 256, 110),
    "IQ2_S": TensorType(22, 256, 82),
    "IQ4_XS": TensorType(23, 256, 136),
    "I8": TensorType(24, 1, 1),
    "I16": TensorType(25, 1, 2),
    "I32": TensorType(26, 1, 4),
    "I64": TensorType(27, 1, 8),
    "F64": TensorType(28, 1, 8),
    "IQ1_M": TensorType(29, 256, 56),
    "BF16": TensorType(30, 1, 2),
    "TQ1_0": TensorType(34, 256, 54),
    "TQ2_0": TensorType(35, 256, 66),
    "MXFP4": TensorType(39, 32, 17),
    "NVFP4": TensorType(40, 64, 36),
    "Q1_0": TensorType(41, 128, 18),
    "Q2_0": TensorType(42, 64, 18),
    "F8_E4M3": TensorType(43, 1, 1),
}
TYPE_NAMES = {kind.id: name for name, kind in TENSOR_TYPES.items()}

FLOAT_TYPES = ("F32", "F16", "BF16")
# What the kernels multiply by: a block format counts as soon as the native code has a type of its name.
WEIGHT_TYPES = FLOAT_TYPES + tuple(
    kind.name for kind in Type if kind.name in TENSOR_TYPES and TENSOR_TYPES[kind.name].block_values > 1
)


def tensor_bytes(type_name: str, shape: tuple[int, ...]) -> int:
    """0 for a fork's own type, which no layout accepts."""
    kind = TENSOR_TYPES.get(type_name)
    return math.prod(shape) // kind.block_values * kind.block_bytes if kind else 0
