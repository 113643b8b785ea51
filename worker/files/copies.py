"""Copies of a model on other disks, which share the reading of its experts."""

from collections.abc import Sequence
from pathlib import Path

from haloq.worker.errors import ModelError
from haloq.worker.files.gguf import GgufFile, open_gguf


def match_copies(gguf: GgufFile, paths: Sequence[Path]) -> list[dict[Path, Path]]:
    """For each copy, its part for each of the model's. Refuses one whose header or sampled weights differ."""
    found = []
    for copy in map(open_gguf, paths):
        if _places(copy) != _places(gguf) or copy.digest() != gguf.digest():
            raise ModelError(f"--model-copy {copy.path} is not a copy of {gguf.path}. Copy the file again.")
        found.append({tensor.path: copy.tensors[name].path for name, tensor in gguf.tensors.items()})
    return found


def _places(gguf: GgufFile) -> dict[str, tuple[int, int]]:
    return {name: (tensor.offset, tensor.nbytes) for name, tensor in gguf.tensors.items()}
