"""Writes a synthetic model."""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from haloq.worker.errors import ModelError
from haloq.worker.files.layouts import Layout
from haloq.worker.files.layouts.base import TensorSpec
from haloq.worker.files.layouts.deepseek_dialects import Dialect
from haloq.worker.files.tensor_types import TENSOR_TYPES, WEIGHT_TYPES
from haloq.worker.files.writer import NewTensor, write_gguf
from haloq.worker.tools.synthetic.deepseek import SyntheticDeepseek
from haloq.worker.tools.synthetic.family import Family, short_name
from haloq.worker.tools.synthetic.llama import SyntheticLlama
from haloq.worker.tools.synthetic.wired import SyntheticWired

Contents = Literal["whole", "sparse", "header"]

_FAMILIES: tuple[type[Family], ...] = (SyntheticLlama, SyntheticDeepseek, SyntheticWired)
ARCHITECTURES = {architecture: family for family in _FAMILIES for architecture in family.presets}


def write_synthetic(
    path: Path,
    architecture: str,
    preset: str = "tiny",
    *,
    seed: int = 0,
    dialect: Dialect = "ds4",
    weight_type: str | None = None,
    tensor_types: Mapping[str, str] | None = None,
    contents: Contents = "whole",
    **changes: Any,
) -> Path:
    """`changes` replace entries of the preset, or fields of the layout.

    `weight_type` is the type of the large matrices: by default Q8_0, with DeepSeek's experts as in its
    Q2 file. `tensor_types` maps patterns such as "blk.2.ffn_*_exps" to types, and comes first.
    A "sparse" file has its full length, but holds only embeddings, vectors and routers.
    """
    if weight_type and weight_type not in WEIGHT_TYPES:
        raise ModelError(f"The weight type must be one of {', '.join(WEIGHT_TYPES)}, not {weight_type}.")
    model = _model(architecture, preset, dialect, changes)
    specs = list(model.tensor_specs())
    for pattern in tensor_types or {}:
        if not any(fnmatchcase(spec.name, pattern) for spec in specs):
            raise ModelError(f"No tensor's name matches {pattern!r}. They read like blk.0.ffn_norm.")
    tensors = []
    for spec in specs:
        type_name = _type_of(spec, model, weight_type, tensor_types or {})
        written = contents == "whole" or len(spec.shape) == 1 or short_name(spec.name) in model.never_holes
        chunks = model.chunks(spec, type_name, seed) if written else None
        tensors.append(NewTensor(spec.file_name, type_name, spec.shape, chunks))
    general = {"general.architecture": architecture, "general.name": f"Synthetic {architecture} ({preset})"}
    threads = len(os.sched_getaffinity(0))
    write_gguf(path, general | model.metadata(), tensors, contents == "header", threads)
    return path


def synthetic_layout(
    architecture: str, preset: str = "tiny", dialect: Dialect = "ds4", **changes: Any
) -> Layout:
    """Of the model that `write_synthetic` would write."""
    return _model(architecture, preset, dialect, changes).layout


def _model(architecture: str, preset: str, dialect: Dialect, changes: dict[str, Any]) -> Family:
    family = ARCHITECTURES[architecture]
    presets = family.presets[architecture]
    if preset not in presets:
        raise ModelError(f"{architecture} has no preset {preset!r}. It has {', '.join(presets)}.")
    model = family({"architecture": architecture} | presets[preset] | changes, dialect)
    for fault in model.layout.faults():
        raise ModelError(f"These sizes make no {architecture} model: {fault}.")
    for spec in model.tensor_specs():
        if any(size < 1 or size % 1 for size in spec.shape):
            raise ModelError(f"These sizes give {spec.name} the shape {list(spec.shape)}.")
    return model


def _type_of(spec: TensorSpec, model: Family, weight_type: str | None, by_pattern: Mapping[str, str]) -> str:
    if len(spec.types) == 1:
        return spec.types[0]
    for pattern, type_name in by_pattern.items():
        if fnmatchcase(spec.name, pattern):
            if type_name not in spec.types or not _fits(spec, type_name):
                raise ModelError(
                    f"{spec.name}, with rows of {spec.shape[0]}, cannot have the type {type_name}."
                )
            return type_name
    # Like llama-quantize, fall back where a row is not a whole number of blocks.
    usual = model.usual_type(short_name(spec.name), weight_type)
    return next(kind for kind in (usual, "Q8_0", "F16") if _fits(spec, kind))


def _fits(spec: TensorSpec, type_name: str) -> bool:
    return spec.shape[0] % TENSOR_TYPES[type_name].block_values == 0
