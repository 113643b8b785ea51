"""Writes a GGUF file, streaming each tensor, so that a model never has to fit in memory."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any, cast

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter
from numpy.typing import NDArray

from haloq.worker.files.header import DEFAULT_ALIGNMENT, SCALAR_CODES
from haloq.worker.files.tensor_types import TENSOR_TYPES, tensor_bytes

_VALUE_TYPES = {np.dtype(code): GGUFValueType(kind) for kind, code in SCALAR_CODES.items()}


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
    partial = path.with_name(path.name + ".partial")
    try:
        *starts, end = _write_header(partial, metadata, tensors)
        with partial.open("r+b") as file:
            file.truncate(starts[0] if header_only and starts else end)
            # GGUFWriter takes only whole tensors, in order, and one of them may be larger than memory.
            if not header_only:
                with ThreadPoolExecutor(threads) as pool:
                    list((pool.map if threads > 1 else map)(_write_tensor, repeat(partial), tensors, starts))
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_header(path: Path, metadata: Mapping[str, Any], tensors: Sequence[NewTensor]) -> list[int]:
    """Returns where each tensor starts, and then where the file ends."""
    writer = GGUFWriter(path, arch="")  # the metadata names it, except in the later parts of a split model
    writer.data_alignment = alignment = int(metadata.get("general.alignment", DEFAULT_ALIGNMENT))
    for key, value in metadata.items():
        if not (isinstance(value, list) and not value):  # as the package's `add_array` does
            writer.add_key_value(key, *_typed(value))
    for tensor in tensors:
        # The package lacks names for the newest types, but writes any number.
        type_id = cast(GGMLQuantizationType, TENSOR_TYPES[tensor.type].id)
        writer.add_tensor_info(tensor.name, tensor.shape[::-1], np.dtype(np.void), tensor.nbytes, type_id)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    sizes = [path.stat().st_size, *(tensor.nbytes for tensor in tensors)]
    return list(accumulate(GGUFWriter.ggml_pad(nbytes, alignment) for nbytes in sizes))


def _write_tensor(path: Path, tensor: NewTensor, offset: int) -> None:
    if tensor.chunks is None:
        return
    with path.open("r+b") as file:
        file.seek(offset)
        written = sum(file.write(np.ascontiguousarray(chunk).data) for chunk in tensor.chunks)
    if written != tensor.nbytes:
        raise ValueError(f"{tensor.name} needs {tensor.nbytes} bytes, but was given {written}")


def _typed(value: Any) -> tuple[Any, GGUFValueType, GGUFValueType | None]:
    """The value, its type, and for an array that of its items."""
    if isinstance(value, str):
        return value, GGUFValueType.STRING, None
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value, GGUFValueType.ARRAY, GGUFValueType.STRING
    array = np.asarray(value) if isinstance(value, np.ndarray | np.generic) else _narrowed(value)
    kind = _VALUE_TYPES[array.dtype]
    return (array.ravel().tolist(), GGUFValueType.ARRAY, kind) if array.ndim else (array.item(), kind, None)


def _narrowed(value: Any) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    if array.dtype.kind == "b":
        return array
    if array.min() < 0:
        return array.astype(np.int32)
    return array.astype(np.uint32 if array.max() < 2**32 else np.uint64)
