"""Llama, and Granite's mixture of experts, which adds a routed feed-forward step and four multipliers."""

from haloq.worker.files.layouts import LlamaLayout
from haloq.worker.layers.attention import Attention
from haloq.worker.layers.feed_forward import Experts, FeedForward
from haloq.worker.layers.layer import Transform
from haloq.worker.layers.residuals import PreNorm
from haloq.worker.layers.rotary import Rotary
from haloq.worker.layers.stack import Stack
from haloq.worker.layers.wiring import Block, Wiring


class Llama(Stack[LlamaLayout]):
    """Its layout is with the files, since the conversion from safetensors writes it too."""

    @staticmethod
    def wire(layout: LlamaLayout) -> Wiring:
        width, hidden_width, divisors = (
            layout.width,
            layout.feed_forward_width,
            layout.tensors.get("rope_freqs"),
        )
        attention = Attention(
            width=width,
            heads=layout.heads,
            key_heads=layout.key_value_heads,
            head_size=layout.head_size,
            scale=layout.attention_scale,
            rotary=Rotary(layout.rope_size, layout.rope_base, layout.rope_linear_scale, divisors=divisors),
        )
        feed_forward: Transform = FeedForward(width, hidden_width)
        if count := layout.expert_count:
            feed_forward = Experts(
                width=width, hidden_width=hidden_width, count=count, used=layout.experts_used
            )
        first, second = (PreNorm(width, norm, layout.residual_scale) for norm in ("attn_norm", "ffn_norm"))
        return Wiring(
            (Block(first, attention, second, feed_forward),) * layout.layers,
            PreNorm(width, "output_norm"),
            embedding_scale=layout.embedding_scale,
            logit_divisor=layout.logit_divisor,
        )
