"""Random values in each number format. Quantised blocks are random codes with fitted scales: that is
fast, and reaches every code."""

import zlib
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.native import CpuBackend, Type
from haloq.worker.files.layouts.engram import PACKED_ROW_BYTES, PACKED_ROW_VALUES
from haloq.worker.files.tensor_types import FLOAT_TYPES, TENSOR_TYPES

_CHUNK_VALUES = 2**22
_POOL_VALUES = 2**16
_CANDIDATE_BLOCKS, _POOL_BLOCKS = 2**16, 2**8


class _Scales(NamedTuple):
    deviation: float  # of random codes at a scale of 1
    byte: int = 0  # where a block's f16 scale is
    minimum_ratio: float = 0  # a second f16 follows, this many times the first, and centres the values
    signed: bool = False  # the codes lean one way, so half of the scales are negative


# A type needs no entry. With one, its blocks are all different, where otherwise they repeat.
_SCALES = {
    "Q8_0": _Scales(73.9),
    "Q4_0": _Scales(4.64, signed=True),
    "Q4_1": _Scales(4.61, 0, -7.5),
    "Q5_0": _Scales(9.25, signed=True),
    "Q5_1": _Scales(9.23, 0, -15.5),
    "Q2_K": _Scales(13.9, 80, 1.5),
    "Q3_K": _Scales(43.3, 108),
    "Q4_K": _Scales(258.0, 0, 7.5),
    "Q5_K": _Scales(527.0, 0, 15.5),
    "Q6_K": _Scales(1365.0, 208),
    "IQ1_S": _Scales(7.3),
    "IQ1_M": _Scales(7.1),
    "IQ2_XXS": _Scales(54.0),
    "IQ2_XS": _Scales(56.1),
    "IQ2_S": _Scales(56.4),
    "IQ3_XXS": _Scales(142.0),
    "IQ3_S": _Scales(140.0),
    "IQ4_NL": _Scales(67.4, signed=True),
    "IQ4_XS": _Scales(1260.0),
    "MXFP4": _Scales(3.06),
    "NVFP4": _Scales(2.93),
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
        elif type_name not in FLOAT_TYPES:
            yield sifted_blocks(random, type_name, chunk, deviation)
        else:
            # Picking from a pool is several times faster than drawing and rounding each value.
            pool = encode_floats(random.normal(mean, deviation, min(chunk, _POOL_VALUES)), type_name)
            yield pool if len(pool) == chunk else pool.take(_random_bytes(random, 2 * chunk).view(np.uint16))


def sifted_blocks(random: np.random.Generator, type_name: str, count: int, deviation: float) -> NDArray[Any]:
    """For a type of any layout: those blocks of random bytes whose values come nearest to the deviation."""
    blocks, sizes = _candidates(type_name)
    with np.errstate(all="ignore"):
        nearest = np.abs(np.log(sizes / deviation)).argsort(kind="stable")[:_POOL_BLOCKS]  # NaN comes last
    return blocks.take(random.choice(nearest, count // TENSOR_TYPES[type_name].block_values), axis=0).ravel()


@cache
def _candidates(type_name: str) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Blocks of random bytes, and the root mean square of each one's values."""
    kind, backend = TENSOR_TYPES[type_name], CpuBackend(1, True)
    data = _random_bytes(generator_for(0, type_name), _CANDIDATE_BLOCKS * kind.block_bytes)
    shape = _CANDIDATE_BLOCKS, kind.block_values
    blocks = backend.allocate(data.nbytes).view(Type[type_name], *shape)
    values = backend.allocate(4 * shape[0] * shape[1]).view(Type.F32, *shape)
    backend.upload(blocks, data)
    backend.gather(values, blocks, None)
    with np.errstate(all="ignore"):
        return data.reshape(-1, kind.block_bytes), np.sqrt(np.square(backend.download(values)).mean(axis=1))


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
    blocks = data.reshape(-1, kind.block_bytes)
    shape = (len(blocks), 4) if type_name == "NVFP4" else len(blocks)
    scale = random.uniform(0.7, 1.3, shape) * (deviation / scales.deviation)
    if scales.signed:
        scale *= random.choice((-1, 1), shape)
    if type_name == "MXFP4":
        blocks[:, 0] = np.rint(np.log2(scale)) + 127
    elif type_name == "NVFP4":
        # E4M3 is the top of an f16 that is 256 times smaller.
        blocks[:, :4] = (((scale / 256).astype(np.float16).view(np.uint16) + 64) >> 7).clip(1, 126)
    elif type_name == "IQ1_M":
        nibbles = scale.astype(np.float16).view(np.uint16)[:, None] >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        halves = blocks.view(np.float16)
        halves[:, scales.byte // 2] = scale
        if scales.minimum_ratio:
            halves[:, scales.byte // 2 + 1] = scale * scales.minimum_ratio
    return data


def _random_bytes(random: np.random.Generator, count: int) -> NDArray[np.uint8]:
    return random.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]
