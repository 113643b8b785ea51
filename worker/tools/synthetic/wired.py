"""Synthetic Qwen and GLM models. Sizes become keys, and the family's own wiring says what tensors follow."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haloq.worker.files.gguf import GgufFile
from haloq.worker.files.header import Header
from haloq.worker.files.layouts.base import TensorSpec
from haloq.worker.files.layouts.deepseek_dialects import Dialect
from haloq.worker.files.layouts.keys import metadata_of
from haloq.worker.files.random_blocks import encode_floats, generator_for
from haloq.worker.layers.wired_layout import WiredLayout, describe
from haloq.worker.models.families import FAMILIES
from haloq.worker.tools.synthetic import templates
from haloq.worker.tools.synthetic.family import GAINS, SPREADS, Family, Sizes, short_name
from haloq.worker.tools.synthetic.vocabulary import tokenizer_keys
from haloq.worker.tools.synthetic.wired_presets import PRESETS

_KEYS = {
    "vocabulary": "vocab_size",
    "layers": "block_count",
    "context_length": "context_length",
    "width": "embedding_length",
    "feed_forward_width": "feed_forward_length",
    "heads": "attention.head_count",
    "key_value_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
    "rope_size": "rope.dimension_count",
    "rope_base": "rope.freq_base",
    "norm_epsilon": "attention.layer_norm_rms_epsilon",
    "expert_count": "expert_count",
    "experts_used": "expert_used_count",
    "expert_width": "expert_feed_forward_length",
    "shared_width": "expert_shared_feed_forward_length",
    "shared_experts": "expert_shared_count",
    "dense_layers": "leading_dense_block_count",
    "routed_scale": "expert_weights_scale",
    "attention_interval": "full_attention_interval",
    "taps": "ssm.conv_kernel",
    "delta_heads": "ssm.time_step_rank",
    "delta_key_heads": "ssm.group_count",
    "delta_head_size": "ssm.state_size",
    "kda_head_size": "kda.head_dim",
    "least_log_decay": "kda.gate_lower_bound",
    "query_rank": "attention.q_lora_rank",
    "latent_rank": "attention.kv_lora_rank",
    "latent_head_size": "attention.key_length_mla",
    "latent_value_size": "attention.value_length_mla",
    "index_heads": "attention.indexer.head_count",
    "index_head_size": "attention.indexer.key_length",
    "index_top_k": "attention.indexer.top_k",
    "streams": "hyper_connection.count",
    "stream_rank": "hyper_connection.low_rank",
    "sinkhorn_rounds": "hyper_connection.sinkhorn_iterations",
    "stream_epsilon": "hyper_connection.epsilon",
    "ngram_size": "ple.ngram_size",
    "ngram_heads": "ple.heads_per_ngram",
    "ngram_taps": "ple.conv_kernel",
}
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_QWEN_CONTROL = ["<|endoftext|>", "<|im_end|>", "<|im_start|>"]
_GLM_CONTROL = [
    "[gMASK]",
    "<|endoftext|>",
    "<|user|>",
    "<|observation|>",
    "<|system|>",
    "<|assistant|>",
    "<sop>",
]
# As llama.cpp's converter and quantiser leave them.
_KEPT_F32 = ("ffn_gate_inp", "ssm_conv1d", "ple_conv1d", "indexer_compressor_ape", "hc_attn_fn", "hc_ffn_fn")


class SyntheticWired(Family):
    """The change `keys` gives further keys of the file, without their prefix."""

    presets = PRESETS
    gains = GAINS | {
        "ffn_gate_up_exps": 1.5,
        "attn_q_b": 1.5,
        "ssm_out": 0.7,
        "ple_conv1d": 0.5,
        "ple_value": 0.5,
        # These are divided by the number of streams.
        **{
            f"hc_{step}_{part}": 4.0 for step in ("attn", "ffn") for part in ("down", "inject", "down_inject")
        },
        "output_hc_down": 4.0,
    }
    spreads = SPREADS | {
        **dict.fromkeys(("_norm_key", "_norm_query", "_norm_conv"), (1.0, 0.2)),
        **dict.fromkeys(("_base", "k_norm.bias", "_ape"), (0.0, 0.5)),
        "_scale": (0.7, 0.1),
        "ssm_dt.bias": (-3.0, 1.0),  # so that a state outlasts many chunks
        "exp_probs_b.bias": (0.0, 0.05),
    }
    layout: WiredLayout

    def __init__(self, sizes: Sizes, dialect: Dialect) -> None:
        self._architecture, further = sizes.pop("architecture"), sizes.pop("keys", {})
        if unknown := sizes.keys() - PRESETS[self._architecture]["tiny"].keys():
            raise TypeError(f"{self._architecture} has no size {min(unknown)}")
        self._tied, self._merged, wire = sizes["tied"], sizes["merged"], FAMILIES[self._architecture].wire
        assert wire
        self._keys = metadata_of(self._architecture, _keys(self._architecture, sizes) | further)
        as_read = {key: np.asarray(value).tolist() for key, value in self._keys.items()}
        self.layout = describe(GgufFile([Header(Path(self._architecture), as_read, [], 0, b"")]), wire)

    def metadata(self) -> dict[str, Any]:
        vocabulary, is_first = self.layout.vocabulary, self._architecture in ("qwen3", "qwen3moe")
        if self._architecture == "glm5-next":
            tags = [*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
            ends = {"tokenizer.ggml.eot_token_id": 2, "tokenizer.ggml.eom_token_id": 3}
            tokenizer, template = tokenizer_keys(vocabulary, "glm4", _GLM_CONTROL, tags) | ends, templates.GLM
        else:
            tokenizer = tokenizer_keys(vocabulary, "qwen2" if is_first else "qwen35", _QWEN_CONTROL, _TAGS)
            template = templates.QWEN3 if is_first else templates.QWEN35
        return self._keys | tokenizer | {"tokenizer.chat_template": template}

    def tensor_specs(self) -> Iterator[TensorSpec]:
        merges = list(self.layout.merges()) if self._merged else []
        left_out = {part.name for _, parts in merges for part in parts} | (
            {"output"} if self._tied else set()
        )
        yield from (spec for spec in super().tensor_specs() if spec.name not in left_out)
        yield from (merged for merged, _ in merges)

    def usual_type(self, name: str, weight_type: str | None) -> str:
        return "F32" if name.startswith(_KEPT_F32) else super().usual_type(name, weight_type)

    def chunks(self, spec: TensorSpec, type_name: str, seed: int) -> Iterator[NDArray[Any]]:
        if short_name(spec.name) != "ssm_a":
            return super().chunks(spec, type_name, seed)
        return iter(
            [encode_floats(-np.exp(generator_for(seed, spec.name).normal(0, 0.5, spec.shape)), type_name)]
        )

    def spread(self, name: str, inputs: int) -> tuple[float, float]:
        if name == "token_embd" and self._tied:
            return super().spread("output", inputs)
        return super().spread(name, inputs)


def _keys(architecture: str, sizes: Sizes) -> dict[str, Any]:
    keys = {_KEYS[name]: value for name, value in sizes.items() if name in _KEYS}
    keys["attention.value_length"] = sizes["head_size"]
    attends = [(layer + 1) % sizes.get("attention_interval", 1) == 0 for layer in range(sizes["layers"])]
    if "delta_heads" in sizes:
        pairs = sizes["rope_size"] // 2
        keys["ssm.inner_size"] = sizes["delta_heads"] * sizes["delta_head_size"]
        keys["rope.dimension_sections"] = np.array(
            [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0], np.int32
        )
    if architecture == "qwen4exp":
        keys["attention.compress_ratios"] = [sizes["index_ratio"] * each for each in attends]
        keys |= _ngram_keys(sizes) if sizes["ngram_layer"] is not None else {}
    if architecture == "glm5-next":
        keys |= dict.fromkeys(("attention.key_length", "attention.value_length"), sizes["latent_rank"])
        keys |= dict.fromkeys(
            ("swiglu_clamp_exp", "swiglu_clamp_shexp"), [float(sizes["swiglu_limit"])] * len(attends)
        )
        keys |= {
            "attention.head_count_kv": [int(each) for each in attends],
            "attention.indexer.kpool": sizes["index_ratio"],
            "attention.layer_norm_epsilon": 1e-6,
            "expert_weights_norm": True,
        }
    return keys


def _ngram_keys(sizes: Sizes) -> dict[str, Any]:
    heads = (sizes["ngram_size"] - 1) * sizes["ngram_heads"]
    rows = sizes["ngram_rows"] + 2 * np.arange(heads, dtype=np.uint64)
    multipliers = np.random.default_rng(0).integers(2**62 // sizes["vocabulary"], size=sizes["ngram_size"])
    return {
        "ple.layers": [sizes["ngram_layer"]],
        "ple.eos_token_id": 0,
        "ple.layer_multipliers": (2 * multipliers + 1).astype(np.uint64),
        "ple.head_offsets": rows.cumsum() - rows,
        "ple.head_vocab_sizes": rows,
        "embedding_length_per_layer_input": sizes["width"] // heads,
    }
