"""Qwen3, dense or with experts: Llama's shape, with normed queries and keys."""

from haloq.worker.files.layouts.keys import Keys
from haloq.worker.layers.attention import Attention
from haloq.worker.layers.feed_forward import Experts, FeedForward, SharedExpert
from haloq.worker.layers.residuals import PreNorm
from haloq.worker.layers.rotary import read_rotary
from haloq.worker.layers.wiring import Block, Wiring


def wire(keys: Keys, layers: int, width: int) -> Wiring:
    block = Block(
        PreNorm(width, "attn_norm"),
        read_attention(keys, width, gated=False),
        PreNorm(width, "ffn_norm"),
        read_feed_forward(keys, width, with_shared_expert=False),
    )
    return Wiring((block,) * layers, PreNorm(width, "output_norm"))


def read_attention(keys: Keys, width: int, gated: bool) -> Attention:
    heads = keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", width // heads)
    keys.require("attention.value_length", head_size)
    keys.require("attention.scale", 0)
    return Attention(
        width=width,
        heads=heads,
        key_heads=keys.size("attention.head_count_kv", heads),
        head_size=head_size,
        scale=head_size**-0.5,
        rotary=read_rotary(keys, head_size),
        normed=True,
        gated=gated,
    )


def read_feed_forward(keys: Keys, width: int, with_shared_expert: bool) -> FeedForward | Experts:
    """No key says whether the chosen experts' weights add up to 1. In every published model they do."""
    if not keys.size("expert_count", 0, least=0):
        return FeedForward(width, keys.size("feed_forward_length"))
    keys.require("expert_gating_func", 0, 1)  # unset, or softmax
    keys.require("expert_weights_norm", True)
    keys.require("expert_weights_scale", 0, 1)
    shared = None
    if with_shared_expert:
        shared = SharedExpert(width, keys.size("expert_shared_feed_forward_length"), gated=True)
    return Experts(
        width=width,
        hidden_width=keys.size("expert_feed_forward_length"),
        count=keys.size("expert_count"),
        used=keys.size("expert_used_count"),
        shared=shared,
    )
