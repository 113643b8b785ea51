"""GLM-5.3 Flash: Kimi delta nets and sparse latent attention, between four Sinkhorn streams."""

from math import inf

from haloq.native import Scoring
from haloq.worker.files.layouts.deepseek import MOST_SINKHORN_ROUNDS, STREAMS
from haloq.worker.files.layouts.keys import Keys
from haloq.worker.layers.delta_net import KimiDeltaNet
from haloq.worker.layers.feed_forward import Experts, FeedForward, SharedExpert
from haloq.worker.layers.indexers import GatedIndexer
from haloq.worker.layers.layer import Transform
from haloq.worker.layers.residuals import MeanReader, SinkhornStreams
from haloq.worker.layers.sparse_attention import LatentAttention
from haloq.worker.layers.wiring import Block, Wiring


def wire(keys: Keys, layers: int, width: int) -> Wiring:
    keys.require("hyper_connection.count", STREAMS)
    rounds, epsilon = (
        keys.size("hyper_connection.sinkhorn_iterations", most=MOST_SINKHORN_ROUNDS),
        keys.positive("hyper_connection.epsilon"),
    )
    first, second = (SinkhornStreams(width, name, rounds, epsilon) for name in ("attn", "ffn"))
    attends = keys.of_each_layer("attention.head_count_kv", layers)
    chooses = keys.of_each_layer("attention.indexer.types", layers, True)
    attention = {
        layer: _attention(keys, width, bool(chooses[layer])) for layer in range(layers) if attends[layer]
    }
    if attention and not chooses[min(attention)]:
        raise keys.gguf.error("the first attention layer has no indexer, and none before it to share")
    delta_net = _delta_net(keys, width)
    blocks = (
        Block(first, attention.get(layer, delta_net), second, feed_forward)
        for layer, feed_forward in enumerate(_feed_forwards(keys, layers, width))
    )
    shared = max((each.indexer.blocks for each in attention.values() if not each.chooses), default=0)
    return Wiring(tuple(blocks), MeanReader(width, "output_norm"), STREAMS, selection_width=shared)


def _delta_net(keys: Keys, width: int) -> KimiDeltaNet:
    heads, size = keys.size("attention.head_count"), keys.size("kda.head_dim")
    return KimiDeltaNet(
        width=width,
        heads=heads,
        key_heads=heads,
        key_size=size,
        value_size=size,
        taps=keys.size("ssm.conv_kernel"),
        least_log_decay=keys.gguf.number(keys.whole("kda.gate_lower_bound"), 0.0),
    )


def _attention(keys: Keys, width: int, chooses: bool) -> LatentAttention:
    keys.require("rope.dimension_count", 0)
    query_rank = keys.size("attention.q_lora_rank")
    indexer = GatedIndexer(
        width=width,
        heads=keys.size("attention.indexer.head_count"),
        head_size=keys.size("attention.indexer.key_length"),
        ratio=keys.size("attention.indexer.kpool"),
        budget=keys.size("attention.indexer.top_k"),
        with_tail=keys.gguf.flag(keys.whole("attention.indexer.kpool_select_tail"), True),
        query_rank=query_rank,
        epsilon=keys.positive("attention.layer_norm_epsilon", 1e-6),
    )
    return LatentAttention(
        width=width,
        heads=keys.size("attention.head_count"),
        query_rank=query_rank,
        rank=keys.size("attention.kv_lora_rank"),
        key_size=keys.size("attention.key_length_mla"),
        value_size=keys.size("attention.value_length_mla"),
        indexer=indexer,
        chooses=chooses,
    )


def _feed_forwards(keys: Keys, layers: int, width: int) -> list[Transform]:
    """A limit of 0 is none. Dense layers have the shared expert's."""
    keys.require("expert_gating_func", 0, 2)  # unset, or sigmoid
    keys.require("expert_weights_norm", True)
    limits = keys.of_each_layer("swiglu_clamp_exp", layers, 0)
    others = keys.of_each_layer("swiglu_clamp_shexp", layers) if "swiglu_clamp_shexp" in keys else limits
    dense_layers = keys.size("leading_dense_block_count", 0, least=0)

    def of_layer(layer: int) -> Transform:
        if layer < dense_layers:
            return FeedForward(width, keys.size("feed_forward_length"), others[layer] or inf)
        hidden_width = keys.size("expert_feed_forward_length")
        return Experts(
            width=width,
            hidden_width=hidden_width,
            count=keys.size("expert_count"),
            used=keys.size("expert_used_count"),
            scoring=Scoring.SIGMOID,
            factor=keys.positive("expert_weights_scale", 1.0),
            biased=True,
            limit=limits[layer] or inf,
            shared=SharedExpert(width, hidden_width * keys.size("expert_shared_count"), others[layer] or inf),
        )

    return [of_layer(layer) for layer in range(layers)]
