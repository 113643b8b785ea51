"""Adds up the operations of DeepSeek V4.1 Flash at a context of 64K, as worker/layers runs them.

Times are pairs, as `costs.seconds` gives them. Uniform routing is the worst case for the cache.
"""

from collections import defaultdict

import numpy as np
from fake_gpu.counting import EXPERT_BYTES, HIDDEN_WIDTH, MATRICES, WIDTH, expert_sizes

from haloq.native import Candidates, Type
from haloq.worker.layers.batch import TILE_ROWS

CONTEXT = 65536
SWEEP_TOKENS = 32768  # `haloq plan` gives these two for a 128 GB machine
CACHED_SHARE = 9675 / 15360
SKEWED_HITS = {1: 0.977, 16: 0.949, 64: 0.902}  # by sequences, from `cache_replay.py skewed`
DISK_BYTES_PER_SECOND = 6.4e9  # measured by others, into registered memory
ENGRAM_ROWS_PER_SECOND = 300_000  # assumed: 32 reads at a time, of about 100 microseconds each
ENGRAM_ROWS = 48  # of a token

_KV_SOURCES = (2, 8, 14, 20)
_INDEX_SOURCES = (*_KV_SOURCES, 24, 28, 32, 36)
_ENGRAM_LAYERS = (1, 14)
_PAIRS_PER_CALL = 2048


def prefill(costs):
    """The seconds of each part for one prompt. Once layer 20 has its entries, only a suffix goes on."""
    parts = defaultdict(lambda: np.zeros(2))
    ahead = np.zeros(2)  # seconds that the disk has had for Engram's rows
    for layer in range(40):
        tokens = CONTEXT if layer < 20 else 1 + (39 - layer) * 127
        sweep = min(tokens, SWEEP_TOKENS)
        # The indexer's cost is linear in the position, so the mean position stands for all.
        own = _layer(costs, layer, TILE_ROWS, CONTEXT // 2 if layer < 20 else CONTEXT, one_sequence=True)
        own = {name: time * max(tokens / TILE_ROWS, 1) for name, time in own.items()}
        if layer == 20:
            reading = costs.row_wise(TILE_ROWS, "read_streams", WIDTH) + _remembering(costs, layer, TILE_ROWS)
            own["dense products"] += reading * CONTEXT / TILE_ROWS
        own["experts"] = _experts(costs, sweep) * tokens / sweep
        # A layer's experts are read while the GPU works on it or on the layer before. Engram's rows are asked
        # for at the start of a sweep, and have what is left of the disk's time, until their own tile.
        spare = sum(own.values()) - _read_seconds(sweep) * tokens / sweep
        own["waiting for experts"] = np.maximum(-spare, 0)
        in_tiles = np.maximum(spare - own["experts"], 0)
        ahead += in_tiles
        if layer in _ENGRAM_LAYERS:
            ahead -= CONTEXT * ENGRAM_ROWS / len(_ENGRAM_LAYERS) / ENGRAM_ROWS_PER_SECOND
            own["waiting for Engram rows"] = np.maximum(-ahead, 0)
        ahead = np.maximum(ahead, 0) + np.maximum(spare, 0) - in_tiles
        for name, time in own.items():
            parts[name] += time
    return parts


def decode(costs, sequences):
    """The seconds of one step on the GPU."""
    layers = (_layer(costs, layer, sequences, CONTEXT, one_sequence=False) for layer in range(40))
    step = sum(sum(parts.values()) for parts in layers) + 40 * _experts(costs, sequences)
    return step + costs.product(sequences, Type.Q8_0, 129280, WIDTH)


def decode_reads(sequences, hits):
    """The seconds of one step's reads, none of which is taken to be hidden."""
    return 40 * _read_seconds(sequences, hits) + sequences * ENGRAM_ROWS / ENGRAM_ROWS_PER_SECOND


def _touched(tokens):
    return 384 * (1 - (1 - 6 / 384) ** tokens)


def _read_seconds(tokens, hits=CACHED_SHARE):
    return _touched(tokens) * (1 - hits) * EXPERT_BYTES / DISK_BYTES_PER_SECOND


def _experts(costs, tokens):
    """Of one layer, from one typical call."""
    tokens = 2 ** int(np.ceil(np.log2(tokens)))  # so that the layers of the suffix share a few counts
    each = 6 * tokens / _touched(tokens)
    sizes = expert_sizes(tokens, round(min(_touched(tokens), _PAIRS_PER_CALL // each - 1, 12)))
    call = costs.experts(tuple(sizes)) + costs.row_wise(sum(sizes), "add_experts", WIDTH)
    return call * _touched(tokens) / len(sizes)


def _remembering(costs, layer, rows):
    """Writing the window, and the global entries and keys."""
    finishing = sum(costs.row_wise(rows, name, 512) for name in ("rms_norm", "rotate", "pack"))
    time = costs.product(rows, *MATRICES["attn_kv"]) + finishing + 2 * costs.row_wise(rows, "gather", 512)
    if layer in _KV_SOURCES:
        compressor = costs.product(rows, Type.F16, 512, WIDTH) * (1 if layer == 20 else 2)
        time = time + compressor + costs.product(rows, Type.F16, 128, 512) + 2 * finishing
    return time


def _layer(costs, layer, rows, position, one_sequence):
    def product(name):
        return costs.product(rows, *MATRICES[name])

    def each_row(name, width):
        return costs.row_wise(rows, name, width)

    step = each_row("read_streams", WIDTH) + costs.stream_weights(rows) + each_row("write_streams", WIDTH)
    dense = _remembering(costs, layer, rows) + product("attn_q_a") + each_row("rms_norm", 1280)
    dense += product("attn_q_b") + product("attn_output_a") + product("attn_output_b")
    dense += 2 * product("ffn_gate_shexp") + each_row("swiglu", HIDDEN_WIDTH) + product("ffn_down_shexp")
    dense += costs.product(rows, Type.F32, 384, WIDTH) + each_row("route", 384)
    if layer in _ENGRAM_LAYERS:
        dense += each_row("gather", 6144) + product("engram_kv") + each_row("engram_gate", WIDTH)
    attention = costs.attention(rows, 512 if layer >= 2 else 0) + 2 * each_row("rotate", 32768)
    indexer = np.zeros(2)
    if layer in _INDEX_SOURCES:
        candidates = (
            Candidates.NONE if layer < 20 else Candidates.CHOOSE if layer == 20 else Candidates.RESTRICT
        )
        indexer += costs.select(rows, position // 2 if layer < 20 else position, candidates, one_sequence)
        indexer += product("indexer.attn_q_b") + costs.product(rows, Type.F16, 32, WIDTH)
        indexer += each_row("rotate", 4096) + each_row("pack", 4096)
    return {"dense products": dense, "attention": attention, "indexer": indexer, "streams": 2 * step}
