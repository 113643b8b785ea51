"""Qwen3.8-Flash-Next: Qwen3.5's layers, with gated streams, sparse attention and a table of n-grams."""

from dataclasses import replace

from haloq.worker.files.layouts.keys import Keys
from haloq.worker.layers.attention import Attention
from haloq.worker.layers.indexers import MeanIndexer
from haloq.worker.layers.ngram_tables import NgramTable
from haloq.worker.layers.ngrams import Ngrams
from haloq.worker.layers.residuals import GatedReader, GatedStreams
from haloq.worker.layers.sparse_attention import IndexedAttention
from haloq.worker.layers.wiring import Block, Caveat, Wiring
from haloq.worker.models.qwen3 import read_attention, read_feed_forward
from haloq.worker.models.qwen35 import read_delta_net, recurrent_layers

_TABLE = "per_layer_token_embd"
_LOST_RATIO = "its attention.compress_ratios are 0, so attention is dense, as in llama.cpp"


def wire(keys: Keys, layers: int, width: int) -> Wiring:
    streams, rank = keys.size("hyper_connection.count", least=2), keys.size("hyper_connection.low_rank")
    first, second = (GatedStreams(width, name, streams, rank) for name in ("hc_attn", "hc_ffn"))
    recurrent = recurrent_layers(keys, layers)
    delta_net, attention = read_delta_net(keys, width, sigmoid_gate=True), _attention(keys, recurrent, width)
    experts, ngrams = (
        read_feed_forward(keys, width, with_shared_expert=True),
        _ngrams(keys, layers, width, streams),
    )
    blocks = (
        Block(first, delta_net if recurrent[layer] else attention, second, experts, ngrams.get(layer))
        for layer in range(layers)
    )
    caveat = Caveat(keys.size("attention.indexer.top_k"), _LOST_RATIO) if attention.unused else None
    return Wiring(tuple(blocks), GatedReader(width, "output_hc", streams, rank), streams, caveat=caveat)


def _attention(keys: Keys, recurrent: list[bool], width: int) -> Attention:
    key, dense = "attention.compress_ratios", read_attention(keys, width, gated=True)
    given = keys.of_each_layer(key, len(recurrent), 0)
    ratios = {int(ratio) for ratio, skips in zip(given, recurrent, strict=True) if not skips}
    if len(ratios) > 1:
        raise keys.gguf.error(
            f"haloq needs one ratio for all attention layers, but {keys.whole(key)} has several"
        )
    indexer = MeanIndexer(
        width=width,
        heads=keys.size("attention.indexer.head_count"),
        head_size=keys.size("attention.indexer.key_length"),
        ratio=max(ratios, default=0),
        budget=keys.size("attention.indexer.top_k"),
        rotary=dense.rotary,
    )
    if ratios != {0}:
        return IndexedAttention(**vars(dense), indexer=indexer)
    return replace(dense, unused=tuple(indexer.tensors()))


def _ngrams(keys: Keys, layers: int, width: int, streams: int) -> dict[int, Ngrams]:
    chosen = keys.integers("ple.layers") if "ple.layers" in keys else ()
    if not chosen:
        return {}
    if len(chosen) > 1 or chosen[0] >= layers:
        raise keys.gguf.error(f"{keys.whole('ple.layers')} must name one of the {layers} layers")
    starts, sizes = keys.integers("ple.head_offsets"), keys.integers("ple.head_vocab_sizes")
    multipliers = keys.integers("ple.layer_multipliers")
    keys.require("ple.ngram_size", len(multipliers))
    keys.require("ple.heads_per_ngram", len(sizes) // max(len(multipliers) - 1, 1))
    stored = keys.gguf.tensors.get(f"{_TABLE}.weight")
    table = NgramTable(
        name=_TABLE,
        rows=stored.shape[-1] if stored else sum(sizes),  # the converter pads it
        row_width=keys.size("embedding_length_per_layer_input"),
        multipliers=multipliers,
        head_starts=starts,
        head_rows=sizes,
        boundary=keys.size("ple.eos_token_id", least=0),
    )
    return {chosen[0]: Ngrams(width=width, streams=streams, taps=keys.size("ple.conv_kernel"), table=table)}
