"""Writes a GGUF file, streaming each tensor, so that a model never has to fit in memory."""

import os
import struct
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haloq.worker.files.header import ARRAY, DEFAULT_ALIGNMENT, MAGIC, SCALAR_CODES, STRING
from haloq.worker.files.tensor_types import TENSOR_TYPES, tensor_bytes

_VERSION = 3
_VALUE_TYPES = {np.dtype(code): kind for kind, code in SCALAR_CODES.items()}


@dataclass(frozen=True)
class NewTensor:
    name: str
    type: str
    shape: tuple[int, ...]
    chunks: Iterable[NDArray[Any]] | None  # its bytes, piece by piece; None leaves a hole

    @property
    def nbytes(self) -> int:
        return tensor_bytes(self.type, self.shape)


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[NewTensor],
    header_only: bool = False,
    threads: int = 1,
) -> None:
    """Python's numbers are stored in 32 bits where they fit. A NumPy value keeps its own type.

    The file appears under its name only when it is complete and on the disk. One writer at a time.
    Each of `threads` takes whole tensors.
    """
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    header = bytearray(MAGIC + struct.pack("<IQQ", _VERSION, len(tensors), len(metadata)))
    for key, value in metadata.items():
        header += _text(key) + _value(value)
    offsets = [0]
    for tensor in tensors:
        axes, type_id = len(tensor.shape), TENSOR_TYPES[tensor.type].id
        header += _text(tensor.name) + struct.pack(f"<I{axes}QIQ", axes, *tensor.shape, type_id, offsets[-1])
        offsets.append(offsets[-1] + tensor.nbytes + -tensor.nbytes % alignment)
    header += bytes(-len(header) % alignment)

    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(header)
            if not header_only:
                file.truncate(len(header) + offsets[-1])
                starts = (len(header) + offset for offset in offsets)
                with ThreadPoolExecutor(threads) as pool:
                    list((pool.map if threads > 1 else map)(_write_tensor, repeat(partial), tensors, starts))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_tensor(path: Path, tensor: NewTensor, offset: int) -> None:
    if tensor.chunks is None:
        return
    with path.open("r+b") as file:
        file.seek(offset)
        written = sum(file.write(np.ascontiguousarray(chunk).data) for chunk in tensor.chunks)
    if written != tensor.nbytes:
        raise ValueError(f"{tensor.name} needs {tensor.nbytes} bytes, but was given {written}")


def _text(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _text(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_text, value))
    array = np.asarray(value) if isinstance(value, np.ndarray | np.generic) else _narrowed(value)
    kind = _VALUE_TYPES[array.dtype]
    prefix = struct.pack("<IIQ", ARRAY, kind, array.size) if array.ndim else struct.pack("<I", kind)
    return prefix + array.tobytes()


def _narrowed(value: Any) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    if array.dtype.kind == "b":
        return array
    if array.min() < 0:
        return array.astype(np.int32)
    return array.astype(np.uint32 if array.max() < 2**32 else np.uint64)
