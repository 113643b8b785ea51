"""Writes the GGUF file of a checkpoint, a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloq.worker.errors import ModelError
from haloq.worker.files.conversion.checkpoint import StoredTensor, stored_tensors
from haloq.worker.files.conversion.config import Config
from haloq.worker.files.conversion.vision import stored_vision_name, vision_layout
from haloq.worker.files.conversion.vocabulary import tokenizer_keys
from haloq.worker.files.layouts.base import TensorSpec
from haloq.worker.files.layouts.keys import metadata_of
from haloq.worker.files.layouts.llama import llama_keys
from haloq.worker.files.layouts.vision import SmolVision, companion_path
from haloq.worker.files.progress import ProgressBar
from haloq.worker.files.writer import NewTensor, write_gguf

_STORED_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_exps": "block_sparse_moe.input_linear",  # each expert's gate rows, then its up rows
    "ffn_up_exps": "block_sparse_moe.input_linear",
    "ffn_down_exps": "block_sparse_moe.output_linear",
}
_FUSED = ("ffn_gate_exps", "ffn_up_exps")
_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "i1", 32)])
_MOSTLY_Q8_0 = 7
_CHUNK_VALUES = 2**17  # small enough to stay in the processor's cache


class _Planned(NamedTuple):
    spec: TensorSpec
    type: str
    stored_name: str


def convert(folder: Path, target: Path, name: str, header_only: bool = False) -> None:
    """`header_only` needs no safetensors. An image encoder goes into the target's companion file."""
    with _clear_errors(folder):
        config = Config(folder)
        layout = config.layout
        general = {"general.name": name, "general.file_type": _MOSTLY_Q8_0, "general.quantization_version": 2}
        metadata = (
            metadata_of(layout.architecture, llama_keys(layout)) | general | tokenizer_keys(folder, config)
        )
        vision = vision_layout(folder, layout.width) if config.has_vision else None
        text_tensors, vision_tensors = _plan_text(config), _plan_vision(vision) if vision else []
        planned = text_tensors + vision_tensors
        stored = {} if header_only else _matching_tensors(folder, planned)
        rope_freqs = config.rope_freqs()

    total = sum(math.prod(each.spec.shape) for each in planned)
    with ProgressBar(
        desc=f"Converting {name} to Q8_0", total=total, unit=" weights", hidden=header_only
    ) as bar:

        def new(each: _Planned, file_name: str) -> NewTensor:
            source = stored.get(each.stored_name)
            chunks = _chunks(each, source, layout.head_size, bar.update) if source else None
            return NewTensor(file_name, each.type, each.spec.shape, chunks)

        if vision:
            tensors = [new(each, each.spec.name) for each in vision_tensors]
            keys = metadata_of(vision.architecture, vision.keys()) | general
            write_gguf(companion_path(target), keys, tensors, header_only)
        tensors = [new(each, each.spec.file_name) for each in text_tensors]
        if rope_freqs is not None:
            tensors.append(NewTensor("rope_freqs.weight", "F32", rope_freqs.shape, [rope_freqs]))
        write_gguf(target, metadata, tensors, header_only)


def quantize_q8_0(values: NDArray[np.float32]) -> NDArray[Any]:
    """The same bits as ggml's quantiser."""
    largest = np.abs(values).ravel()
    for _ in range(5):  # much faster than a maximum along an axis of 32
        largest = np.maximum(largest[0::2], largest[1::2])
    scales = largest / np.float32(127)
    inverse = np.divide(1, scales, out=np.zeros_like(scales), where=scales >= np.finfo(np.float32).tiny)
    scaled = values.reshape(-1, 32) * inverse[:, None]
    scaled += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), scaled)  # halves round away from 0
    blocks = np.empty(len(scales), _Q8_0_BLOCK)
    blocks["scale"], blocks["codes"] = scales, scaled
    return blocks.view(np.uint8)


@contextmanager
def _clear_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"A JSON file of the checkpoint {folder} lacks its usual form: {error!r}.") from None


def _type_of(spec: TensorSpec) -> str:
    if len(spec.shape) == 1 or spec.name.endswith("ffn_gate_inp"):
        return "F32"
    return "F16" if spec.shape[0] % 32 else "Q8_0"


def _plan_text(config: Config) -> list[_Planned]:
    left_out = {"rope_freqs", *(["output"] if config.tied else [])}
    root = "model.text_model." if config.has_vision else "model."
    planned = []
    for spec in config.layout.tensor_specs():
        if spec.name not in left_out:
            *block, part = spec.name.split(".")
            name = (f"model.layers.{block[1]}." if block else "") + _STORED_NAMES[part] + ".weight"
            planned.append(_Planned(spec, _type_of(spec), name.replace("model.", root)))
    return planned


def _plan_vision(layout: SmolVision) -> list[_Planned]:
    specs = [TensorSpec(name, shape) for name, shape in layout.shapes().items()]
    return [
        _Planned(spec, "F32" if "_embd" in spec.name else _type_of(spec), stored_vision_name(spec.name))
        for spec in specs
    ]


def _matching_tensors(folder: Path, planned: list[_Planned]) -> dict[str, StoredTensor]:
    stored = stored_tensors(folder)
    for spec, _, name in planned:
        shape = list(spec.shape[::-1])
        if spec.name.endswith(_FUSED):
            shape[1] *= 2
        if name not in stored:
            raise ModelError(f"The checkpoint {folder} lacks the tensor {name}.")
        if list(stored[name].shape) != shape:
            raise ModelError(
                f"{stored[name].path}: {name} has the shape {list(stored[name].shape)}, "
                f"but config.json calls for {shape}."
            )
    for name in sorted(stored.keys() - {each.stored_name for each in planned} - {"lm_head.weight"}):
        if not name.endswith("rotary_emb.inv_freq"):
            raise ModelError(f"{stored[name].path}: haloq does not implement the tensor {name}.")
    return stored


def _chunks(
    planned: _Planned, source: StoredTensor, head_size: int, on_values: Callable[[int], object]
) -> Iterator[NDArray[Any]]:
    spec, type_name, _ = planned
    for rows in _rows(spec, source, head_size):
        if not np.isfinite(rows).all():
            raise ModelError(f"{source.path} is damaged: {source.name} holds values that are not finite.")
        on_values(rows.size)
        yield (
            quantize_q8_0(rows)
            if type_name == "Q8_0"
            else rows.astype("<f2" if type_name == "F16" else "<f4")
        )


def _rows(spec: TensorSpec, source: StoredTensor, head_size: int) -> Iterator[NDArray[np.float32]]:
    part, width, row_count = spec.name.split(".")[-1], spec.shape[0], math.prod(spec.shape[1:])
    if part in ("attn_q", "attn_k"):
        # Hugging Face rotates value i with value i + head_size / 2. GGUF makes those neighbours.
        for first in range(0, row_count, head_size):
            halves = source.read_rows(first, head_size).reshape(2, -1, width)
            yield halves.swapaxes(0, 1).reshape(head_size, width)
        return
    spans = [(0, row_count)]
    if part in _FUSED:
        _, rows, experts = spec.shape
        spans = [((2 * expert + _FUSED.index(part)) * rows, rows) for expert in range(experts)]
    step = max(1, _CHUNK_VALUES // width)
    for first, count in spans:
        for done in range(0, count, step):
            yield source.read_rows(first + done, min(step, count - done))
