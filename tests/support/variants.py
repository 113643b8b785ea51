"""Small synthetic models whose shapes, types and dialects differ in every way that the forward passes see."""

from support.models import tiny_model

_FEW_EXPERTS = {"expert_count": 5, "experts_used": 2}
_NARROW = _FEW_EXPERTS | {"width": 96, "feed_forward_width": 64, "weight_type": "Q8_0"}
# fmt: off
_VARIANTS = {
    "llama": ("llama", {}),
    "llama, odd heads": ("llama", {
        "width": 160, "feed_forward_width": 96, "heads": 6, "key_value_heads": 2, "head_size": 48,
        "rope_size": 32, "rope_linear_scale": 4.0, "rope_freqs": True, "tied": True, "weight_type": "BF16",
    }),
    "granite": ("granitemoe", {}),
    "granite, K types": ("granitemoe", _FEW_EXPERTS | {
        "key_value_heads": 1, "weight_type": "Q6_K", "tensor_types": {"blk.1.ffn_*_exps": "Q4_K"},
    }),
    "v4.1": ("deepseek41", {}),
    "v4.1, llama.cpp's dialect, mixed experts": ("deepseek41", _FEW_EXPERTS | {
        "dialect": "llama.cpp", "engram_hash_heads": 2, "tensor_types": {"blk.[25].ffn_*_exps": "Q4_K"},
    }),
    "v4.1, Engram at the candidate layer, gaps": ("deepseek41", _NARROW | {
        "ratios": (2, 0, 2, 1, 0, 1, 1), "kv_sources": (0, 3), "index_sources": (0, 2, 3, 6),
        "engram_layers": (0, 3), "window": 7, "heads": 3, "output_groups": 3, "output_rank": 32,
        "head_size": 64, "rope_size": 18, "index_heads": 5, "index_head_size": 128,
        "index_top_k": 9, "candidate_blocks": 4, "candidate_block_size": 3,
    }),
    "v4.1, a decoder of ratio 2, no Engram": ("deepseek41", _NARROW | {
        "ratios": (1, 2, 2, 2), "kv_sources": (0, 1), "index_sources": (0, 1, 3), "engram_layers": (),
        "window": 130, "head_size": 192, "heads": 2, "sinkhorn_rounds": 2, "stream_epsilon": 0.01,
        "norm_epsilon": 0.01, "index_top_k": 70, "candidate_blocks": 8, "candidate_block_size": 12,
    }),
    "v4.1, 1017": ("deepseek41", _NARROW | {
        "ratios": (1, 1), "kv_sources": (0,), "index_sources": (0,), "engram_layers": (), "is_1017": True,
    }),
    "v4.1, a window of one": ("deepseek41", _NARROW | {
        "ratios": (1, 1), "kv_sources": (0,), "index_sources": (0,), "engram_layers": (0,), "window": 1,
    }),
    "v4": ("deepseek4", {}),
    "v4, llama.cpp's dialect, mixed experts": ("deepseek4", _FEW_EXPERTS | {
        "dialect": "llama.cpp", "ratios": (4, 0, 128, 4), "hash_layers": 0, "head_size": 192,
        "index_head_size": 64, "index_heads": 3, "tensor_types": {"blk.3.ffn_*_exps": "Q4_K"},
    }),
    "v4, windows only": ("deepseek4", _NARROW | {"ratios": (0, 0), "hash_layers": 2}),
}
_ODD_HEADS = {"width": 96, "heads": 6, "key_value_heads": 2, "head_size": 24, "rope_size": 6}
_ODD_DELTA = {"delta_heads": 6, "delta_key_heads": 2, "delta_head_size": 24, "taps": 3}
_WIRED = {
    "qwen3": ("qwen3", {}),
    "qwen3, YaRN, odd heads": ("qwen3", _ODD_HEADS | {"rope_size": 24, "tied": True, "layers": 2, "keys": {
        "rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64,
    }}),
    "qwen3moe": ("qwen3moe", {}),
    "qwen35": ("qwen35", {}),
    "qwen35, odd heads and layers": ("qwen35", _ODD_HEADS | _ODD_DELTA | {"keys": {
        "attention.recurrent_layers": [False, True, True, True], "ssm.inner_size": 6 * 40,
    }}),
    "qwen35moe": ("qwen35moe", {}),
    "qwen4exp": ("qwen4exp", {}),
    "qwen4exp, odd sizes": ("qwen4exp", _ODD_HEADS | _ODD_DELTA | _FEW_EXPERTS | {
        "layers": 3, "streams": 3, "stream_rank": 10, "index_ratio": 3, "index_top_k": 33,
        "index_head_size": 20, "ngram_size": 4, "ngram_heads": 1, "ngram_taps": 2,
    }),
    "glm5-next": ("glm5-next", {}),
    "glm5-next, odd sizes, a shared indexer": ("glm5-next", _FEW_EXPERTS | {
        "width": 96, "heads": 3, "kda_head_size": 24, "latent_rank": 40, "latent_head_size": 24,
        "dense_layers": 2, "shared_experts": 2, "index_ratio": 5, "index_top_k": 35,
        "least_log_decay": 0.0, "swiglu_limit": 1.0,
        "keys": {
            "attention.head_count_kv": [0, 1, 1, 0], "attention.indexer.types": [True, True, False, True],
        },
    }),
}
# fmt: on
VARIANTS = tuple(_VARIANTS)
WIRED_VARIANTS = tuple(_WIRED)  # transformers is their reference


def variant(name, **changes):
    architecture, own = (_VARIANTS | _WIRED)[name]
    return tiny_model(architecture, **own | changes)
