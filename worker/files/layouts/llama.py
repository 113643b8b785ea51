"""The `llama` and `granitemoe` architectures, as llama.cpp's converter writes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from haloq.worker.files.gguf import GgufFile
from haloq.worker.files.layouts.base import RotaryLayout, TensorSpec
from haloq.worker.files.layouts.keys import MOST_LAYERS, Keys


@dataclass(frozen=True, kw_only=True)
class LlamaLayout(RotaryLayout):
    """Rotation turns adjacent pairs at the start of a head: the converter reorders q and k for that.

    Pair k turns by position * rope_base^(-2k / rope_size) / rope_linear_scale, divided also by
    tensors["rope_freqs"][k] where the file has that. Experts are weighted by the softmax of the
    chosen router logits.
    """

    key_value_heads: int
    attention_scale: float  # multiplies q.k
    rope_linear_scale: float = 1.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what attention and the feed-forward step add
    logit_divisor: float = 1.0

    def tensor_specs(self) -> Iterator[TensorSpec]:
        width, queries, keys = self.width, self.heads * self.head_size, self.key_value_heads * self.head_size
        yield TensorSpec("token_embd", (width, self.vocabulary))
        yield TensorSpec("output_norm", (width,))
        yield TensorSpec("output", (width, self.vocabulary), optional=True)
        yield TensorSpec("rope_freqs", (self.rope_size // 2,), optional=True)
        for layer in range(self.layers):
            shapes: dict[str, tuple[int, ...]] = {
                "attn_norm": (width,),
                "attn_q": (width, queries),
                "attn_k": (width, keys),
                "attn_v": (width, keys),
                "attn_output": (queries, width),
                "ffn_norm": (width,),
            }
            if self.expert_count:
                shapes["ffn_gate_inp"] = (width, self.expert_count)
            else:
                shapes["ffn_gate"] = shapes["ffn_up"] = (width, self.feed_forward_width)
                shapes["ffn_down"] = (self.feed_forward_width, width)
            yield from (TensorSpec(f"blk.{layer}.{name}", shape) for name, shape in shapes.items())
            if self.expert_count:
                yield from self.expert_specs(layer)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.heads % self.key_value_heads:
            yield f"{self.heads} heads cannot share {self.key_value_heads} key and value heads evenly"


def read_llama(gguf: GgufFile) -> LlamaLayout:
    keys = Keys(gguf)
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", width // heads)
    context_length = keys.size("context_length")
    keys.require_plain_arithmetic(
        {"attention.value_length": head_size, "expert_shared_feed_forward_length": 0}
    )
    keys.require("expert_gating_func", 0, 1)  # unset, or softmax
    if 0 < keys.size("attention.sliding_window", 0, least=0) < context_length:
        keys.require("attention.sliding_window", 0)

    def multiplier(key: str, neutral: float) -> float:
        return keys.positive(key) if gguf.number(keys.whole(key), 0.0) else neutral

    keys.require("rope.scaling.type", "none", "linear")
    scaled = gguf.text(keys.whole("rope.scaling.type"), "linear") == "linear"
    layout = LlamaLayout(
        architecture=gguf.architecture,
        vocabulary=keys.vocabulary(),
        layers=keys.size("block_count", most=MOST_LAYERS),
        context_length=context_length,
        width=width,
        heads=heads,
        head_size=head_size,
        key_value_heads=keys.size("attention.head_count_kv", heads),
        rope_size=keys.size("rope.dimension_count", head_size),
        rope_base=keys.positive("rope.freq_base", 10_000.0),
        rope_linear_scale=multiplier("rope.scaling.factor", multiplier("rope.scale_linear", 1.0))
        if scaled
        else 1.0,
        feed_forward_width=keys.size("feed_forward_length"),
        expert_count=keys.size("expert_count", 0, least=0),
        experts_used=keys.size("expert_used_count", 0, least=0),
        norm_epsilon=keys.positive("attention.layer_norm_rms_epsilon"),
        attention_scale=multiplier("attention.scale", head_size**-0.5),
        embedding_scale=multiplier("embedding_scale", 1.0),
        residual_scale=multiplier("residual_scale", 1.0),
        logit_divisor=multiplier("logit_scale", 1.0),
    )
    return layout.with_tensors_of(gguf, gguf.tensors)


def llama_keys(layout: LlamaLayout) -> dict[str, Any]:
    """The keys, without their prefix, from which `read_llama` reads `layout`."""
    keys: dict[str, Any] = {
        "block_count": layout.layers,
        "context_length": layout.context_length,
        "embedding_length": layout.width,
        "feed_forward_length": layout.feed_forward_width,
        "attention.head_count": layout.heads,
        "attention.head_count_kv": layout.key_value_heads,
        "attention.key_length": layout.head_size,
        "attention.value_length": layout.head_size,
        "attention.layer_norm_rms_epsilon": float(layout.norm_epsilon),
        "rope.freq_base": float(layout.rope_base),
        "rope.dimension_count": layout.rope_size,
        "vocab_size": layout.vocabulary,
    }
    if layout.rope_linear_scale != 1:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(layout.rope_linear_scale)}
    if layout.expert_count:
        keys |= {"expert_count": layout.expert_count, "expert_used_count": layout.experts_used}
    if layout.architecture == "granitemoe":
        keys |= {
            "attention.scale": float(layout.attention_scale),
            "embedding_scale": float(layout.embedding_scale),
            "residual_scale": float(layout.residual_scale),
            "logit_scale": float(layout.logit_divisor),
        }
    return keys
