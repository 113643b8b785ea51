"""Random values in each number format. Quantised blocks are random codes with fitted scales: that is
fast, and reaches every code."""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.worker.files.layouts.engram import PACKED_ROW_BYTES, PACKED_ROW_VALUES
from haloq.worker.files.tensor_types import TENSOR_TYPES

_CHUNK_VALUES = 2**22
_POOL_VALUES = 2**16


class _Scales(NamedTuple):
    byte: int  # where a block's f16 scale is
    deviation: float  # of random codes at a scale of 1
    minimum_ratio: float = 0  # a second f16 follows, this many times the first, and centres the values


_SCALES = {
    "Q8_0": _Scales(0, 73.9),
    "Q2_K": _Scales(80, 13.9, 1.5),
    "Q4_K": _Scales(0, 258.0, 7.5),
    "Q6_K": _Scales(208, 1365.0),
    "IQ2_XXS": _Scales(0, 54.0),
}


def generator_for(seed: int, tensor_name: str) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64([seed, zlib.crc32(tensor_name.encode())]))


def random_values(
    random: np.random.Generator, type_name: str, count: int, deviation: float, mean: float = 0
) -> Iterator[NDArray[Any]]:
    """The bytes of `count` values, in chunks. Only the float types can have a mean."""
    for start in range(0, count, _CHUNK_VALUES):
        chunk = min(_CHUNK_VALUES, count - start)
        if type_name in _SCALES:
            yield _random_blocks(random, type_name, chunk, deviation)
            continue
        # Picking from a pool is several times faster than drawing and rounding each value.
        pool = encode_floats(random.normal(mean, deviation, min(chunk, _POOL_VALUES)), type_name)
        yield pool if chunk <= _POOL_VALUES else pool.take(_random_bytes(random, 2 * chunk).view(np.uint16))


def encode_floats(values: NDArray[Any], type_name: str) -> NDArray[Any]:
    if type_name == "BF16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype({"F32": np.float32, "F16": np.float16}[type_name])


def random_engram_rows(random: np.random.Generator, count: int) -> Iterator[NDArray[np.uint8]]:
    """Packed rows whose values have a deviation of about 1."""
    chunk_rows = _CHUNK_VALUES // PACKED_ROW_VALUES
    for start in range(0, count, chunk_rows):
        rows = _random_bytes(random, min(chunk_rows, count - start) * PACKED_ROW_BYTES)
        rows = rows.reshape(-1, PACKED_ROW_BYTES)
        codes, scales = rows[:, :PACKED_ROW_VALUES], rows[:, PACKED_ROW_VALUES:]
        codes[codes & 0x7F == 0x7F] -= 1  # those would be NaN
        scales[:] = 120 + (scales & 1)
        yield rows


def decode_engram_rows(rows: NDArray[np.uint8]) -> NDArray[np.float64]:
    code = np.arange(256)
    exponent, mantissa = code >> 3 & 15, code & 7
    magnitude = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    e4m3: NDArray[np.float64] = np.where(code >> 7, -magnitude, magnitude)
    scales = 2.0 ** (rows[:, PACKED_ROW_VALUES:] - 127.0)
    return e4m3[rows[:, :PACKED_ROW_VALUES]] * scales.repeat(32, axis=1)


def _random_blocks(random: np.random.Generator, type_name: str, count: int, deviation: float) -> NDArray[Any]:
    kind, scales = TENSOR_TYPES[type_name], _SCALES[type_name]
    data = _random_bytes(random, count // kind.block_values * kind.block_bytes)
    if type_name == "Q8_0":
        np.maximum(data.view(np.int8), -127, out=data.view(np.int8))  # no quantiser writes -128
    halves = data.view(np.float16).reshape(-1, kind.block_bytes // 2)
    scale = random.uniform(0.7, 1.3, len(halves)) * (deviation / scales.deviation)
    halves[:, scales.byte // 2] = scale
    if scales.minimum_ratio:
        halves[:, scales.byte // 2 + 1] = scale * scales.minimum_ratio
    return data


def _random_bytes(random: np.random.Generator, count: int) -> NDArray[np.uint8]:
    return random.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]
