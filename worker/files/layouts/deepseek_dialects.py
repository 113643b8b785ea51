"""The keys of DeepSeek files. ds4 spells those of V4.1 as Hugging Face does, and all others as llama.cpp."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from haloq.worker.files.gguf import GgufFile, TensorInfo
from haloq.worker.files.layouts.deepseek import V4_INDEXED_RATIO, DeepseekLayout
from haloq.worker.files.layouts.deepseek_checkpoints import key_naming_1017
from haloq.worker.files.layouts.engram import SHARED_TABLE, engram_keys, read_engram
from haloq.worker.files.layouts.keys import MOST_LAYERS, Keys
from haloq.worker.files.tensor_types import tensor_bytes

Dialect = Literal["ds4", "llama.cpp"]

# A field of the layout: its key in Hugging Face's spelling, and in llama.cpp's.
_SIZES = {
    "context_length": ("max_position_embeddings", "context_length"),
    "width": ("hidden_size", "embedding_length"),
    "feed_forward_width": ("moe_intermediate_size", "expert_feed_forward_length"),
    "heads": ("num_attention_heads", "attention.head_count"),
    "head_size": ("head_dim", "attention.key_length"),
    "rope_size": ("qk_rope_head_dim", "rope.dimension_count"),
    "query_rank": ("q_lora_rank", "attention.q_lora_rank"),
    "output_rank": ("o_lora_rank", "attention.output_lora_rank"),
    "output_groups": ("o_groups", "attention.output_group_count"),
    "expert_count": ("n_routed_experts", "expert_count"),
    "experts_used": ("num_experts_per_tok", "expert_used_count"),
    "window": ("sliding_window", "attention.sliding_window"),
    "index_heads": ("index_n_heads", "attention.indexer.head_count"),
    "index_head_size": ("index_head_dim", "attention.indexer.key_length"),
    "index_top_k": ("index_topk", "attention.indexer.top_k"),
    "streams": ("hc_mult", "hyper_connection.count"),
    "sinkhorn_rounds": ("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"),
}
_NUMBERS = {
    "norm_epsilon": ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    "stream_epsilon": ("hc_eps", "hyper_connection.epsilon"),
    "routed_scale": ("routed_scaling_factor", "expert_weights_scale"),
    "rope_base": ("rope_theta", "rope.freq_base"),
    "compressed_rope_base": ("compress_rope_theta", "attention.compress_rope_freq_base"),
    "yarn_factor": ("rope_scaling.factor", "rope.scaling.factor"),
    "yarn_beta_fast": ("rope_scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    "yarn_beta_slow": ("rope_scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    "yarn_original_context": (
        "rope_scaling.original_max_position_embeddings",
        "rope.scaling.original_context_length",
    ),
}
_DEFAULTS = {"yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0}
_INTEGER_NUMBERS = ("rope_theta", "compress_rope_theta", "rope.scaling.original_context_length")
_V41_SIZES = {
    "candidate_layer": ("candidate_source_layer_id", "attention.indexer.candidate_source_layer"),
    "candidate_blocks": ("candidate_topk_blocks", "attention.indexer.candidate_top_k_blocks"),
    "candidate_block_size": ("candidate_block_size", "attention.indexer.candidate_block_size"),
}
_V41_LISTS = {
    "kv_sources": ("kv_source_layer_ids", "attention.kv_source_layers"),
    "index_sources": ("index_source_layer_ids", "attention.indexer.source_layers"),
}
_LAYERS = ("num_hidden_layers", "block_count")
_RATIOS = ("compress_ratios", "attention.compress_ratios")
# The keys of which haloq implements one value.
_FIXED: tuple[dict[str, Any], dict[str, Any]] = (
    {
        "num_key_value_heads": 1,
        "n_shared_experts": 1,
        "scoring_func": "sqrtsoftplus",
        "hidden_act": "silu",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
    },
    {
        "attention.head_count_kv": 1,
        "expert_shared_count": 1,
        "expert_gating_func": 4,  # the square root of softplus
        "expert_weights_norm": True,
        "rope.scaling.type": "yarn",
    },
)
_HUGGING_FACE, _LLAMA_CPP = 0, 1


def read_deepseek(gguf: GgufFile) -> DeepseekLayout:
    keys = Keys(gguf)
    is_v41 = gguf.architecture == "deepseek41"
    spelling = _HUGGING_FACE if is_v41 and _LAYERS[_LLAMA_CPP] not in keys else _LLAMA_CPP
    if "engram.file" in keys:
        raise gguf.error(
            "it has the layout that ISTA-DASLab published before 27 October 2026. "
            "Download the current files, or convert these with that repository's script"
        )
    keys.require_plain_arithmetic(_FIXED[spelling])
    layers, offered = _without_draft_layers(keys, keys.size(_LAYERS[spelling], most=MOST_LAYERS))
    ratios = keys.integers(_RATIOS[spelling])[:layers]  # the list may go on, for draft layers
    fields: dict[str, Any] = {name: keys.size(key[spelling]) for name, key in _SIZES.items()}
    fields |= {name: keys.positive(key[spelling], _DEFAULTS.get(name)) for name, key in _NUMBERS.items()}
    keys.require("attention.value_length", fields["head_size"])
    if is_v41:
        keys.require("hash_layer_count", 0)
        fields |= {name: keys.size(key[spelling], least=0) for name, key in _V41_SIZES.items()}
        fields |= {name: keys.integers(key[spelling]) for name, key in _V41_LISTS.items()}
        fields["engram"] = read_engram(keys, spelling == _HUGGING_FACE, layers)
        fields["is_1017"] = key_naming_1017(gguf) is not None
    else:
        fields |= v4_sources(ratios)
        fields["hash_layers"] = keys.size("hash_layer_count", least=0)
    layout = DeepseekLayout(
        architecture=gguf.architecture,
        vocabulary=keys.vocabulary(),
        layers=layers,
        ratios=ratios,
        swiglu_limits=_swiglu_limits(keys, spelling, layers),
        **fields,
    )
    return layout.with_tensors_of(
        gguf, {name: _canonical(tensor, layout) for name, tensor in offered.items()}
    )


def v4_sources(ratios: tuple[int, ...]) -> dict[str, Any]:
    return {
        "kv_sources": tuple(layer for layer, ratio in enumerate(ratios) if ratio),
        "index_sources": tuple(layer for layer, ratio in enumerate(ratios) if ratio == V4_INDEXED_RATIO),
    }


def deepseek_keys(layout: DeepseekLayout, dialect: Dialect) -> dict[str, Any]:
    """The keys, without their prefix, from which `read_deepseek` reads `layout`."""
    spelling = _HUGGING_FACE if layout.is_v41 and dialect == "ds4" else _LLAMA_CPP
    keys = {"vocab_size": layout.vocabulary, _LAYERS[spelling]: layout.layers, **_FIXED[spelling]}
    keys[_RATIOS[spelling]] = list(layout.ratios)
    for name, key in (_SIZES | _V41_SIZES if layout.is_v41 else _SIZES).items():
        keys[key[spelling]] = getattr(layout, name)
    for name, key in _NUMBERS.items():
        keys[key[spelling]] = (int if key[spelling] in _INTEGER_NUMBERS else float)(getattr(layout, name))
    if layout.is_v41:
        keys |= {key[spelling]: list(getattr(layout, name)) for name, key in _V41_LISTS.items()}
    if spelling == _HUGGING_FACE:
        keys["swiglu_limit"] = float(layout.swiglu_limits[0])
    else:
        keys["swiglu_clamp_exp"] = [float(limit) for limit in layout.swiglu_limits]
        keys["attention.value_length"] = layout.head_size
        keys["hash_layer_count"] = layout.hash_layers
    return keys | (engram_keys(layout.engram) if layout.engram else {})


def _swiglu_limits(keys: Keys, spelling: int, layers: int) -> tuple[float, ...]:
    def per_layer(key: str) -> tuple[float, ...]:
        if isinstance(keys.gguf.metadata.get(keys.whole(key)), list):
            return tuple(keys.gguf.numbers(keys.whole(key))[:layers])
        return (keys.positive(key),) * layers

    limits = per_layer("swiglu_limit" if spelling == _HUGGING_FACE else "swiglu_clamp_exp")
    if "swiglu_clamp_shexp" in keys and per_layer("swiglu_clamp_shexp") != limits:
        raise keys.gguf.error(f"haloq needs {keys.whole('swiglu_clamp_shexp')} to equal swiglu_clamp_exp")
    return limits


def _without_draft_layers(keys: Keys, blocks: int) -> tuple[int, Mapping[str, TensorInfo]]:
    """The last blocks may serve speculative decoding only. Files that lack them may still have the key."""
    layers = blocks - keys.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
    if f"blk.{layers}.nextn.eh_proj.weight" not in keys.gguf.tensors:
        return blocks, keys.gguf.tensors
    drafts = tuple(f"blk.{layer}." for layer in range(layers, blocks))
    return layers, {name: tensor for name, tensor in keys.gguf.tensors.items() if not name.startswith(drafts)}


def _canonical(tensor: TensorInfo, layout: DeepseekLayout) -> TensorInfo:
    """llama.cpp also accepts an axis for the output groups, and spare rows in its Engram table."""
    shape = tensor.shape
    if tensor.name.endswith(".attn_output_a.weight") and len(shape) == 3:
        shape = (shape[0], shape[1] * shape[2])
    elif tensor.name == f"{SHARED_TABLE}.weight" and len(shape) == 2 and layout.engram:
        shape = (shape[0], min(shape[1], layout.engram.row_counts().get(SHARED_TABLE, 0)))
    return replace(tensor, shape=shape, nbytes=tensor_bytes(tensor.type, shape))
