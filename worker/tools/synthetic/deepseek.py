"""Synthetic DeepSeek V4.1 and V4 models. With one seed, both dialects hold the same V4.1."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haloq.worker.files import random_blocks as blocks
from haloq.worker.files.layouts.base import TensorSpec
from haloq.worker.files.layouts.deepseek import STREAMS, DeepseekLayout
from haloq.worker.files.layouts.deepseek_checkpoints import REVISION_1017
from haloq.worker.files.layouts.deepseek_dialects import Dialect, deepseek_keys, v4_sources
from haloq.worker.files.layouts.engram import SHARED_TABLE, Engram, build_engram
from haloq.worker.files.layouts.keys import metadata_of
from haloq.worker.tools.synthetic.family import GAINS, SPREADS, Family, Sizes, short_name
from haloq.worker.tools.synthetic.vocabulary import tokenizer_keys

# fmt: off
_DEEPSEEK = {
    "vocabulary": 129_280, "context_length": 2**20, "heads": 64, "head_size": 512, "rope_size": 64,
    "output_rank": 1024, "output_groups": 8, "window": 128, "experts_used": 6,
    "index_head_size": 128, "index_top_k": 512,
    "streams": STREAMS, "sinkhorn_rounds": 20, "stream_epsilon": 1e-6,
    "rope_base": 10_000.0, "compressed_rope_base": 160_000.0,
    "yarn_factor": 16.0, "yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0, "yarn_original_context": 65_536.0,
    "swiglu_limit": 10.0, "routed_scale": 1.5,
}
_V41 = _DEEPSEEK | {
    "width": 5120, "feed_forward_width": 2304, "query_rank": 1280, "expert_count": 384, "index_heads": 32,
    "norm_epsilon": 1e-20, "ratios": (0, 0) + (2,) * 18 + (1,) * 20,
    "kv_sources": (2, 8, 14, 20), "index_sources": (2, 8, 14, 20, 24, 28, 32, 36),
    "candidate_blocks": 2048, "candidate_block_size": 8,
    "engram_layers": (1, 14), "engram_hash_heads": 8, "engram_least_prime": 16_000_000,
}
_V4 = _DEEPSEEK | {
    "width": 4096, "feed_forward_width": 2048, "query_rank": 1024, "expert_count": 256, "index_heads": 64,
    "norm_epsilon": 1e-6, "ratios": (0, 0) + (4, 128) * 20 + (4,), "hash_layers": 3,
}
# A low limit and a short original context make the clamp and YaRN matter.
_TINY_DEEPSEEK = {
    "vocabulary": 512, "context_length": 8192, "width": 256, "feed_forward_width": 256,
    "heads": 4, "head_size": 128, "rope_size": 64, "query_rank": 96, "output_rank": 64, "output_groups": 2,
    "window": 24, "expert_count": 16, "experts_used": 3, "index_heads": 16, "index_top_k": 20,
    "swiglu_limit": 2.0, "yarn_original_context": 256.0,
}
_EIGHT_V41_LAYERS = {"ratios": (0, 0, 2, 2, 1, 1, 1, 1), "kv_sources": (2, 4), "index_sources": (2, 4, 6)}

_PRESETS: dict[str, dict[str, Sizes]] = {
    "deepseek41": {
        "tiny": _V41 | _TINY_DEEPSEEK | _EIGHT_V41_LAYERS | {
            "index_head_size": 64, "candidate_blocks": 10, "candidate_block_size": 4,
            "engram_layers": (1, 3), "engram_hash_heads": 1, "engram_least_prime": 200,
        },
        "real": _V41,
        "real-widths": _V41 | _EIGHT_V41_LAYERS | {
            "expert_count": 64, "engram_layers": (1,), "engram_least_prime": 10_000,
        },
    },
    "deepseek4": {
        "tiny": _V4 | _TINY_DEEPSEEK | {"ratios": (0, 0, 4, 128, 4, 128), "hash_layers": 2},
        "real": _V4,
        "real-widths": _V4 | {"ratios": (0, 0) + (4, 128) * 3, "expert_count": 64, "hash_layers": 1},
    },
}
_CONTROL_TOKENS = ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>")
_MARKERS = (
    "<｜deepseek_image｜>", "<｜latest_reminder｜>", "<｜System｜>", "<｜User｜>", "<｜Assistant｜>",
    "<think>", "</think>", "｜DSML｜",
)
# fmt: on
_NGRAM_LENGTH = 4

# As in the published Q2 files.
_DS4_V41_ALIGNMENT = 16_384
_Q2_TYPES = {"ffn_gate_exps": "IQ2_XXS", "ffn_up_exps": "IQ2_XXS", "ffn_down_exps": "Q2_K"}
_F16_STARTS = ("token_embd", "hc_", "output_hc_", "attn_compressor", "indexer", "engram_kv")
_ALWAYS_F32 = ("engram_q_norm", "engram_k_norm", "engram_gate")
# Keys whose integers are not stored as u32.
_KEY_TYPES: dict[str, type[np.generic]] = {
    "attention.indexer.candidate_source_layer": np.int32,
    "engram.multipliers": np.uint64,
    "ple.head_offsets": np.uint64,
    "ple.head_vocab_sizes": np.uint64,
    "ple.layer_multipliers": np.uint64,
}


class SyntheticDeepseek(Family):
    """The `ratios` among its sizes set the number of layers."""

    presets = _PRESETS
    gains = GAINS | {"attn_q_b": 1.4, "attn_compressor_gate": 1.5, "indexer_compressor_gate": 1.5}
    spreads = SPREADS | {
        "_base": (0.0, 1.0),
        "_scale": (0.6, 0.15),
        "_sinks": (2.0, 1.0),
        "_ape": (0.0, 1.0),
        ".bias": (0.4, 0.15),
    }
    never_holes = (*Family.never_holes, "ffn_gate_tid2eid", *_ALWAYS_F32)
    layout: DeepseekLayout

    def __init__(self, sizes: Sizes, dialect: Dialect) -> None:
        self._dialect = dialect
        layers = len(sizes["ratios"])
        derived: Sizes = {"layers": layers, "swiglu_limits": (sizes.pop("swiglu_limit"),) * layers}
        if sizes["architecture"] == "deepseek4":
            derived |= v4_sources(sizes["ratios"])
        else:
            engram = [sizes.pop(f"engram_{name}") for name in ("layers", "hash_heads", "least_prime")]
            derived["engram"] = _engram(sizes["vocabulary"], dialect, *engram) if engram[0] else None
            derived["candidate_layer"] = sizes["kv_sources"][-1]
        self.layout = DeepseekLayout(**derived | sizes)

    def metadata(self) -> dict[str, Any]:
        layout, keys = self.layout, deepseek_keys(self.layout, self._dialect)
        keys |= {key: np.array(keys[key], kind) for key, kind in _KEY_TYPES.items() if key in keys}
        aligned = (
            {"general.alignment": _DS4_V41_ALIGNMENT} if layout.is_v41 and self._dialect == "ds4" else {}
        )
        tokenizer = tokenizer_keys(layout.vocabulary, "joyai-llm", _CONTROL_TOKENS, _MARKERS, adds_bos=True)
        source = {"general.source.revision": REVISION_1017} if layout.is_1017 else {}
        return aligned | source | metadata_of(layout.architecture, keys) | tokenizer

    def tensor_specs(self) -> Iterator[TensorSpec]:
        for spec in super().tensor_specs():
            if (name := short_name(spec.name)) in _ALWAYS_F32:
                yield replace(spec, only_type="F32")
            elif self.layout.is_v41 or name != "exp_probs_b_vl.bias":
                yield spec

    def usual_type(self, name: str, weight_type: str | None) -> str:
        if name == SHARED_TABLE:
            return "BF16"
        if name == "ffn_gate_inp" or name.endswith("_ape"):
            return "F16" if not self.layout.is_v41 and self._dialect == "ds4" else "F32"
        if name.startswith(_F16_STARTS):
            return weight_type if weight_type in ("F32", "BF16") else "F16"
        return weight_type or _Q2_TYPES.get(name, "Q8_0")

    def chunks(self, spec: TensorSpec, type_name: str, seed: int) -> Iterator[NDArray[Any]]:
        name, random = short_name(spec.name), blocks.generator_for(seed, spec.name)
        if name == "engram_embd":
            yield from blocks.random_engram_rows(random, spec.shape[1])
        elif name == SHARED_TABLE and type_name in ("BF16", "F32"):
            yield from self._unpacked_engram_rows(type_name, seed)
        elif name == "engram_gate":
            sides = (TensorSpec(spec.name.replace("gate", f"{side}_norm"), spec.shape) for side in "qk")
            for factors in zip(*(self.chunks(side, "F32", seed) for side in sides), strict=True):
                yield np.multiply(*factors)
        elif name == "ffn_gate_tid2eid":
            yield self._hashed_experts(random)
        else:
            yield from super().chunks(spec, type_name, seed)

    def _unpacked_engram_rows(self, type_name: str, seed: int) -> Iterator[NDArray[Any]]:
        assert self.layout.engram
        for layer, table in self.layout.engram.tables.items():
            random = blocks.generator_for(seed, f"blk.{layer}.engram_embd")
            for rows in blocks.random_engram_rows(random, sum(table.primes)):
                yield blocks.encode_floats(blocks.decode_engram_rows(rows), type_name)

    def _hashed_experts(self, random: np.random.Generator) -> NDArray[np.int32]:
        """Distinct experts for each token."""
        draws = random.random((self.layout.vocabulary, self.layout.expert_count), np.float32)
        used = self.layout.experts_used
        return draws.argpartition(used - 1, axis=1)[:, :used].astype(np.int32)


def _engram(
    vocabulary: int, dialect: Dialect, layers: tuple[int, ...], hash_heads: int, least_prime: int
) -> Engram:
    random = np.random.default_rng(vocabulary)
    token_map = tuple(random.integers(vocabulary * 3 // 4, size=vocabulary).tolist())
    halves = random.integers(2**62 // vocabulary, size=len(layers) * _NGRAM_LENGTH)
    return build_engram(
        packed=dialect == "ds4",
        layers=layers,
        primes=tuple(islice(_primes(least_prime), len(layers) * (_NGRAM_LENGTH - 1) * hash_heads)),
        multipliers=tuple((2 * halves + 1).tolist()),
        token_map=token_map,
        pad_id=token_map[2],
    )


def _primes(least: int) -> Iterator[int]:
    return (n for n in count(max(least, 2)) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
