"""A Hugging Face checkpoint folder: its JSON files, and its safetensors read piece by piece."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haloq.worker.errors import ModelError
from haloq.worker.files.tensor_types import FLOAT_TYPES, tensor_bytes
from haloq.worker.files.values import decode

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
_MOST_JSON_BYTES = 128 * 2**20


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    shape: tuple[int, ...]  # slowest axis first
    path: Path
    offset: int

    def read_rows(self, first: int, count: int) -> NDArray[np.float32]:
        row_bytes = tensor_bytes(self.type, self.shape[-1:])
        with self.path.open("rb") as file:
            file.seek(self.offset + first * row_bytes)
            return decode(file.read(count * row_bytes), self.type).reshape(count, -1)


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if not path.is_file():
        if optional:
            return {}
        raise ModelError(f"{path} is missing, and the conversion needs it.")
    with path.open("rb") as file:
        return _parse_object(file.read(_MOST_JSON_BYTES), path)


def shard_names(folder: Path) -> list[str]:
    if not (index := read_json(folder / SHARD_INDEX, optional=True)):
        return [SINGLE_FILE]
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in shards.values()
    ):
        raise ModelError(f"{folder / SHARD_INDEX} must map each tensor to a file in its own folder.")
    return sorted(set(shards.values()))


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    return {tensor.name: tensor for name in shard_names(folder) for tensor in _read_shard(folder / name)}


def _read_shard(path: Path) -> list[StoredTensor]:
    """The safetensors package cannot hand BF16 to NumPy, and the format is only a length and some JSON."""
    if not path.is_file():
        raise ModelError(f"{path} is missing, and the conversion needs it.")
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MOST_JSON_BYTES:
            raise ModelError(f"{path} is not a safetensors file. After a git clone, run `git lfs pull`.")
        entries = _parse_object(file.read(header_bytes), path)
    entries.pop("__metadata__", None)
    data_start, file_bytes = 8 + header_bytes, path.stat().st_size
    tensors = []
    for name, entry in entries.items():
        type_name, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        if type_name not in FLOAT_TYPES:
            raise ModelError(f"{path}: {name} has the type {type_name}. haloq converts F32, F16 and BF16.")
        if start < 0 or end - start != tensor_bytes(type_name, shape):
            raise ModelError(f"{path} is damaged: the size of {name} does not fit its shape.")
        if data_start + end > file_bytes:
            raise ModelError(f"{path} is cut short: the tensor {name} is incomplete. Download it again.")
        tensors.append(StoredTensor(name, type_name, shape, path, data_start + start))
    return tensors


def _parse_object(data: bytes, path: Path) -> dict[str, Any]:
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is damaged: {error}.") from None
    if not isinstance(parsed, dict):
        raise ModelError(f"{path} is damaged: it must hold a JSON object.")
    return parsed
