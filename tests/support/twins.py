"""A transformers model with the sizes and weights of a synthetic Qwen or GLM file."""

import re

import numpy as np

from haloq.worker.files.gguf import open_gguf
from haloq.worker.files.values import read_floats

# By transformers' name within a layer or the model, without ".weight". Several tensors are joined by rows.
# fmt: off
_NAMES = {
    "embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_output", "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm",
    **{
        f"mlp.{owner}{part}_proj": f"ffn_{part}{ending}"
        for part in ("gate", "up", "down")
        for owner, ending in (("", ""), ("shared_expert.", "_shexp"), ("shared_experts.", "_shexp"))
    },
    "mlp.gate": "ffn_gate_inp", "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps", "mlp.experts.down_proj": "ffn_down_exps",
    "linear_attn.in_proj_qkv": "attn_qkv", "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta", "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d", "linear_attn.dt_bias": "ssm_dt.bias", "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm", "linear_attn.out_proj": "ssm_out",
    # Flash-Next
    "self_attn.indexer.index_qk_proj": "indexer.q_proj indexer.k_proj",
    **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
    **{
        f"{theirs}.{part}": f"{ours}_{ending}"
        for theirs, ours in (
            ("attn_hyper_connection", "hc_attn"), ("mlp_hyper_connection", "hc_ffn"),
            ("hyper_connection_mixer", "output_hc"),
        )
        for part, ending in (
            ("hc_norm", "norm"), ("input_mix_weight_down", "down"), ("input_mix_weight_up", "up"),
            ("block_inject_weight", "inject"),
        )
    },
    "ple.key_proj": "ple_key", "ple.value_proj": "ple_value", "ple.conv1d": "ple_conv1d",
    **{f"ple.norm_{part}": f"ple_norm_{part}" for part in ("key", "query", "conv")},
    "ple.ple_embedding.ngram_embedding": "per_layer_token_embd",
    # GLM
    **{f"{step}_hc.{part}": f"hc_{step}_{part}"
       for step in ("attn", "ffn") for part in ("fn", "base", "scale")},
    "self_attn.conv1d": "ssm_conv1d_q ssm_conv1d_k ssm_conv1d_v", "self_attn.b_proj": "ssm_beta",
    **{f"self_attn.forget_gate.f_{part}_proj": f"ssm_f_{part}" for part in "ab"},
    **{f"self_attn.g_{part}_proj": f"ssm_g_{part}" for part in "ab"},
    "self_attn.forget_gate.dt_bias": "ssm_dt.bias", "self_attn.forget_gate.A_log": "ssm_a",
    "self_attn.o_norm": "ssm_norm", "self_attn.q_a_proj": "attn_q_a", "self_attn.q_b_proj": "attn_q_b",
    "self_attn.q_a_layernorm": "attn_q_a_norm", "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa", "self_attn.kv_b_proj": "attn_k_b attn_v_b",
    "self_attn.indexer.wq_b": "indexer.attn_q_b", "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm", "self_attn.indexer.k_norm.bias": "indexer.k_norm.bias",
    "self_attn.indexer.weights_proj": "indexer.proj",
    "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape",
    "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate",
}
_SIZES = {
    "vocab_size": "vocab_size", "num_hidden_layers": "block_count", "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length", "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count", "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts_per_tok": "expert_used_count", "moe_intermediate_size": "expert_feed_forward_length",
}
_QWEN_SIZES = {
    "num_key_value_heads": "attention.head_count_kv", "head_dim": "attention.key_length",
    "num_experts": "expert_count", "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel", "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count", "linear_num_value_heads": "ssm.time_step_rank",
    "hc_count": "hyper_connection.count", "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count", "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k", "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram", "ple_conv_kernel_size": "ple.conv_kernel",
    "eos_token_id": "ple.eos_token_id",
}
_GLM_SIZES = {
    "num_key_value_heads": "attention.head_count", "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count", "routed_scaling_factor": "expert_weights_scale",
    "q_lora_rank": "attention.q_lora_rank", "kv_lora_rank": "attention.kv_lora_rank",
    "qk_nope_head_dim": "attention.key_length_mla", "v_head_dim": "attention.value_length_mla",
    "index_n_heads": "attention.indexer.head_count", "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k", "index_kpool": "attention.indexer.kpool",
    "hc_eps": "hyper_connection.epsilon", "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "first_k_dense_replace": "leading_dense_block_count",
}
_QWEN_CLASSES = {
    "qwen3": "Qwen3", "qwen3moe": "Qwen3Moe", "qwen35": "Qwen3_5", "qwen35moe": "Qwen3_5Moe",
    "qwen4exp": "Qwen4Exp",
}
_HASH_KEYS = {
    "layer_multipliers": "layer_multipliers", "ngram_heads_vocab_sizes": "head_vocab_sizes",
    "ngram_heads_offsets": "head_offsets",
}
_NO_VISION = {
    "depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8, "out_hidden_size": 8,
    "projection_intermediate_size": 8,
}
# fmt: on


def twin_of(path):
    import torch
    import transformers

    torch.set_num_threads(1)  # its threads spin, which is very slow on a busy machine
    gguf = open_gguf(path)
    keys = {key.removeprefix(f"{gguf.architecture}."): value for key, value in gguf.metadata.items()}
    if gguf.architecture == "glm5-next":
        config = transformers.Glm5NextConfig(text_config=_glm_config(keys), vision_config=_NO_VISION)
        model = transformers.Glm5NextForConditionalGeneration(config)
    else:
        kind = getattr(transformers, f"{_QWEN_CLASSES[gguf.architecture]}ForCausalLM")
        tied = "output.weight" not in gguf.tensors
        model = kind(kind.config_class(**_qwen_config(keys), tie_word_embeddings=tied))
    for name, target in model.state_dict().items():
        if "visual" in name:
            continue
        if hashing := _HASH_KEYS.get(name.rpartition(".")[2]):
            target.copy_(torch.tensor(keys[f"ple.{hashing}"]))
            continue
        values = torch.from_numpy(_values(gguf, keys, name))
        if "ngram_embedding" in name:
            target[: len(values)] = values  # the rest is padding
        else:
            target.copy_(values.reshape(target.shape))
    return model.eval()


def twin_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(input_ids=torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()


def _sizes(keys, names):
    return {theirs: keys[ours] for theirs, ours in (_SIZES | names).items() if ours in keys} | {
        "norm_topk_prob": True
    }


def _layer_types(recurrent):
    return ["linear_attention" if each else "full_attention" for each in recurrent]


def _qwen_config(keys):
    config, layers = _sizes(keys, _QWEN_SIZES), range(keys["block_count"])
    config["rope_parameters"] = rope = {"rope_type": "default", "rope_theta": keys["rope.freq_base"]}
    if "rope.scaling.type" in keys:
        rope["original_max_position_embeddings"] = keys["rope.scaling.original_context_length"]
        rope |= {"rope_type": "yarn", "factor": keys["rope.scaling.factor"]}
    if "ssm.inner_size" in keys:
        rope["partial_rotary_factor"] = keys["rope.dimension_count"] / config["head_dim"]
        rope["mrope_section"] = keys["rope.dimension_sections"][:3]
        usual = [(layer + 1) % keys["full_attention_interval"] for layer in layers]
        config["layer_types"] = _layer_types(keys.get("attention.recurrent_layers", usual))
        config["linear_value_head_dim"] = keys["ssm.inner_size"] // keys["ssm.time_step_rank"]
    if "ple.layers" in keys:
        config |= {
            "output_gate_type": "sigmoid",
            "indexer_kv_heads": 1,
            "indexer_compress_ratio": max(keys["attention.compress_ratios"]),
            "ple_layer_ids": [keys["ple.layers"][0] + 1],
            "ngram_vocab_size_base": max(keys["ple.head_vocab_sizes"]),
            "split_ngram_parts": 2,
        }
    return config


def _glm_config(keys):
    layers, dense = keys["block_count"], keys["leading_dense_block_count"]
    bound = keys["kda.gate_lower_bound"] or None
    return _sizes(keys, _GLM_SIZES) | {
        "pad_token_id": None,
        "mla_use_nope": True,
        "swiglu_limit": keys["swiglu_clamp_exp"][0],
        "layer_types": _layer_types(not heads for heads in keys["attention.head_count_kv"]),
        "mlp_layer_types": ["dense"] * dense + ["sparse"] * (layers - dense),
        "indexer_types": [
            "full" if own else "shared" for own in keys.get("attention.indexer.types", [True] * layers)
        ],
        "linear_attn_config": {
            "num_heads": keys["attention.head_count"],
            "head_dim": keys["kda.head_dim"],
            "short_conv_kernel_size": keys["ssm.conv_kernel"],
            "gate_lower_bound": bound,
            "safe_gate": bound is not None,
        },
    }


def _values(gguf, keys, theirs):
    """Undoes what llama.cpp's converter does."""
    layer, part = re.fullmatch(
        r"(?:model\.)?(?:language_model\.)?(?:layers\.(\d+)\.)?(.*?)(?:\.weight)?", theirs
    ).groups()
    name, is_hybrid_qwen = _NAMES[part], "ssm.inner_size" in keys
    name = {"ffn_norm": "post_attention_norm"}.get(name, name) if is_hybrid_qwen else name

    def read(name):
        spellings = (f"blk.{layer}.{name}.weight", f"blk.{layer}.{name}", f"{name}.weight")
        spellings += ("token_embd.weight",) * (name == "output")
        values = read_floats(next(gguf.tensors[each] for each in spellings if each in gguf.tensors))
        return (
            values.swapaxes(1, 2)
            if name == "attn_k_b"
            else values.squeeze(1)
            if "conv1d_" in name
            else values
        )

    parts = [read(each) for each in name.split()]
    values = np.concatenate(parts, axis=-2) if len(parts) > 1 else parts[0]
    if name == "ssm_a":
        values = np.log(-values)
    if is_hybrid_qwen and "_norm" in name and name != "ssm_norm":
        values = values - 1
    if part.startswith("linear_attn.") and name != "ssm_norm":
        values = _grouped_by_key_head(values.T if name == "ssm_out" else values, name, keys)
        values = values.T if name == "ssm_out" else values
    return np.ascontiguousarray(values)


def _grouped_by_key_head(values, name, keys):
    """In the file, value head h has key head h modulo their number."""
    key_heads, heads = keys["ssm.group_count"], keys["ssm.time_step_rank"]
    first = 2 * key_heads * keys["ssm.state_size"] if name in ("attn_qkv", "ssm_conv1d") else 0
    own = values[first:]
    return np.concatenate(
        [values[:first], own.reshape(heads // key_heads, key_heads, -1).swapaxes(0, 1).reshape(own.shape)]
    )
