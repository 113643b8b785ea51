"""The sizes of synthetic Qwen and GLM models."""

from haloq.worker.tools.synthetic.family import Sizes

# fmt: off
_TINY = {
    "vocabulary": 512, "layers": 4, "context_length": 8192, "width": 256, "feed_forward_width": 256,
    "heads": 4, "key_value_heads": 2, "head_size": 64, "rope_size": 64, "rope_base": 10_000.0,
    "norm_epsilon": 1e-6, "tied": False, "merged": False,
}
_TINY_EXPERTS = {"expert_count": 12, "experts_used": 3, "expert_width": 64}
_TINY_DELTA = _TINY | {
    "rope_size": 16, "attention_interval": 2, "taps": 4,
    "delta_heads": 4, "delta_key_heads": 2, "delta_head_size": 32,
}
_TINY_HYBRID = _TINY_DELTA | _TINY_EXPERTS | {"shared_width": 96}
_TINY_INDEXER = {"index_heads": 8, "index_head_size": 32, "index_top_k": 24, "index_ratio": 4}
_TINY_FLASH_NEXT = _TINY_HYBRID | _TINY_INDEXER | {
    "streams": 4, "stream_rank": 32,
    "ngram_layer": 2, "ngram_size": 3, "ngram_heads": 2, "ngram_rows": 997, "ngram_taps": 4,
}
_TINY_GLM = _TINY | _TINY_EXPERTS | _TINY_INDEXER | {
    "rope_size": 0, "attention_interval": 2, "taps": 4, "kda_head_size": 32,
    "query_rank": 96, "latent_rank": 128, "latent_head_size": 32, "latent_value_size": 64,
    "dense_layers": 1, "shared_experts": 1, "routed_scale": 2.5, "swiglu_limit": 3.0,
    "least_log_decay": -5.0, "streams": 4, "sinkhorn_rounds": 20, "stream_epsilon": 1e-6,
}

_QWEN3_8B = _TINY | {
    "vocabulary": 151_936, "layers": 36, "context_length": 40_960, "width": 4096,
    "feed_forward_width": 12_288,
    "heads": 32, "key_value_heads": 8, "head_size": 128, "rope_size": 128, "rope_base": 1e6,
}
_QWEN3_30B = _QWEN3_8B | {
    "layers": 48, "width": 2048, "feed_forward_width": 6144, "key_value_heads": 4,
    "expert_count": 128, "experts_used": 8, "expert_width": 768,
}
_QWEN35_9B = _TINY_DELTA | {
    "vocabulary": 248_320, "layers": 32, "context_length": 262_144, "width": 4096,
    "feed_forward_width": 12_288,
    "heads": 16, "key_value_heads": 4, "head_size": 256, "rope_size": 64, "rope_base": 1e7,
    "attention_interval": 4, "delta_heads": 32, "delta_key_heads": 16, "delta_head_size": 128,
}
_QWEN35_35B = _QWEN35_9B | {
    "layers": 40, "width": 2048, "feed_forward_width": 512, "key_value_heads": 2,
    "expert_count": 256, "experts_used": 8, "expert_width": 512, "shared_width": 512,
}
_FLASH_NEXT = _TINY_FLASH_NEXT | _QWEN35_35B | {
    "layers": 48, "width": 2560, "heads": 24, "delta_heads": 48,
    "expert_count": 512, "experts_used": 10, "expert_width": 640, "shared_width": 640, "stream_rank": 320,
    "index_heads": 4, "index_head_size": 128, "index_top_k": 2048,
    "ngram_layer": 1, "ngram_heads": 8, "ngram_rows": 20_000_003,
}
_GLM_FLASH = _TINY_GLM | {
    "vocabulary": 154_880, "layers": 45, "context_length": 1_048_576, "width": 4096,
    "feed_forward_width": 12_288,
    "heads": 64, "norm_epsilon": 1e-5, "attention_interval": 4, "kda_head_size": 128,
    "query_rank": 1536, "latent_rank": 512, "latent_head_size": 256, "latent_value_size": 256,
    "dense_layers": 3, "expert_count": 288, "experts_used": 8, "expert_width": 2048, "swiglu_limit": 10.0,
    "index_heads": 32, "index_head_size": 128, "index_top_k": 2048,
}
# fmt: on


def _presets(tiny: Sizes, real: Sizes, **cuts: int) -> dict[str, Sizes]:
    """`real-widths` has one period of the layers, and few enough experts for a small machine."""
    return {"tiny": tiny, "real": real, "real-widths": real | {"layers": 4, "vocabulary": 32_768} | cuts}


PRESETS = {
    "qwen3": _presets(_TINY, _QWEN3_8B),
    "qwen3moe": _presets(_TINY | _TINY_EXPERTS, _QWEN3_30B, expert_count=32),
    "qwen35": _presets(_TINY_DELTA, _QWEN35_9B),
    "qwen35moe": _presets(_TINY_HYBRID, _QWEN35_35B, expert_count=32),
    "qwen4exp": _presets(_TINY_FLASH_NEXT, _FLASH_NEXT, expert_count=32, ngram_rows=20_011),
    "glm5-next": _presets(_TINY_GLM, _GLM_FLASH, expert_count=16, dense_layers=1),
}
