"""Qwen3.5 and its successors, dense or with experts: gated delta nets, and gated attention in between."""

from haloq.worker.files.layouts.keys import Keys
from haloq.worker.layers.delta_net import DeltaNet
from haloq.worker.layers.residuals import PreNorm
from haloq.worker.layers.wiring import Block, Wiring
from haloq.worker.models.qwen3 import read_attention, read_feed_forward


def wire(keys: Keys, layers: int, width: int) -> Wiring:
    delta_net, attention = read_delta_net(keys, width), read_attention(keys, width, gated=True)
    feed_forward = read_feed_forward(keys, width, with_shared_expert=True)
    first, second = PreNorm(width, "attn_norm"), PreNorm(width, "post_attention_norm")
    blocks = (
        Block(first, delta_net if recurrent else attention, second, feed_forward)
        for recurrent in recurrent_layers(keys, layers)
    )
    return Wiring(tuple(blocks), PreNorm(width, "output_norm"))


def recurrent_layers(keys: Keys, layers: int) -> list[bool]:
    if "attention.recurrent_layers" in keys:
        return [bool(flag) for flag in keys.of_each_layer("attention.recurrent_layers", layers)]
    interval = keys.size("full_attention_interval", 4)
    return [(layer + 1) % interval != 0 for layer in range(layers)]


def read_delta_net(keys: Keys, width: int, sigmoid_gate: bool = False) -> DeltaNet:
    """The keys have the names of a state-space model's."""
    heads = keys.size("ssm.time_step_rank")
    return DeltaNet(
        width=width,
        heads=heads,
        key_heads=keys.size("ssm.group_count"),
        key_size=keys.size("ssm.state_size"),
        value_size=keys.size("ssm.inner_size", least=heads) // heads,
        taps=keys.size("ssm.conv_kernel"),
        sigmoid_gate=sigmoid_gate,
    )
