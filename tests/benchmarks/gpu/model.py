"""The work of each layer of DeepSeek V4.1 Flash 1017, in the order in which the engine launches it."""

import numpy as np
from benchmarks.gpu.machines import Work
from fake_gpu.counting import HIDDEN_WIDTH, MATRICES, WIDTH, expert_sizes

from haloq.native import Candidates, Type

LAYERS, DECODER_FROM = 40, 20
ENGRAM_LAYERS = (1, 14)
_KV_SOURCES = (2, 8, 14, 20)
_INDEX_SOURCES = (*_KV_SOURCES, 24, 28, 32, 36)
_STAGED_PAIRS = 2048  # in one turn of a call to `experts`


def touched(tokens, experts):
    """How many of a layer's experts so many tokens take, if they take six at random."""
    return experts * (1 - (1 - 6 / experts) ** tokens)


def routed_experts(costs, tokens, experts, held_pairs):
    """Of one layer, from one typical turn. A full one begins and ends in the middle of an expert."""
    counted = 2 ** int(np.ceil(np.log2(tokens)))  # so that the layers of the suffix share a few counts
    used, pairs = touched(counted, experts), 6 * counted
    sizes = expert_sizes(counted, round(used), experts)
    turns = 1
    if pairs > _STAGED_PAIRS:
        ends = (np.cumsum(sizes) - sizes[0] // 2).clip(0, _STAGED_PAIRS)
        sizes, turns = np.diff(np.unique(ends), prepend=0).tolist(), pairs / _STAGED_PAIRS
    turn = costs.experts(tuple(sizes)) + costs.steps(sum(sizes), WIDTH, "add_experts")
    # Each time that the held outputs are added, every row looks for its own among them.
    looking = costs.steps(tokens, WIDTH, "add_no_experts") * (pairs // held_pairs)
    return turn * turns + looking + costs.steps(tokens, WIDTH, "group_pairs")


def head(costs, rows):
    return costs.steps(rows, WIDTH, "read_streams") + costs.product(rows, Type.Q8_0, 129280, WIDTH)


def leaving(costs, layer, rows):
    """Of rows that only write their state in a layer."""
    entry = costs.steps(rows, WIDTH, "read_streams", "matmul") + _product(costs, rows, "attn_kv")
    return entry + _remembering(costs, layer, rows)


def dense(costs, layer, rows, position, one_sequence):
    """All but the routed experts, by part."""

    def steps(width, *names):
        return costs.steps(rows, width, *names)

    # In a sweep, the last layer's streams were written for all the tiles first.
    streams = steps(WIDTH, "write_streams", "read_streams")
    streams += steps(WIDTH, "write_streams") + steps(WIDTH, "read_streams") if one_sequence else streams
    streams += (costs.stream_sums(rows) + steps(WIDTH, "stream_weights", "matmul")) * 2
    products = _product(costs, rows, "attn_kv", "attn_q_a") + _remembering(costs, layer, rows)
    products += steps(1280, "rms_norm", "matmul") + _product(costs, rows, "attn_q_b")
    products += costs.product(rows, *MATRICES["attn_output_a"]) + costs.product(
        rows, *MATRICES["attn_output_b"]
    )
    products += costs.product(rows, Type.F32, 384, WIDTH, staged=True) + steps(384, "route")
    products += _product(costs, rows, "ffn_gate_shexp", "ffn_gate_shexp")
    products += steps(HIDDEN_WIDTH, "swiglu", "matmul") + _product(costs, rows, "ffn_down_shexp")
    if layer in ENGRAM_LAYERS:
        products += (
            steps(6144, "gather") + costs.product(rows, *MATRICES["engram_kv"]) + steps(WIDTH, "engram_gate")
        )
    indexer = Work()
    if layer in _INDEX_SOURCES:
        kinds = Candidates.CHOOSE if layer == DECODER_FROM else Candidates.RESTRICT
        entries = max(position // 2 if layer < DECODER_FROM else position, 256) // 256 * 256
        candidates = kinds if layer >= DECODER_FROM and entries > 8 * 2048 else Candidates.NONE
        indexer = costs.select(rows, entries, candidates, one_sequence)
        indexer += costs.product(rows, *MATRICES["indexer.attn_q_b"]) + costs.product(
            rows, Type.F16, 32, WIDTH
        )
        indexer += steps(4096, "rotate") + steps(4096, "pack")
    seen = min(position // 2 if layer < DECODER_FROM else position, 512) // 256 * 256
    attention = costs.attention(rows, seen if layer >= 2 else 0)
    return {"dense products": products, "attention": attention, "indexer": indexer, "streams": streams}


def _product(costs, rows, *names):
    """Matrices of one kind and one x, which share a launch."""
    type, _, width = MATRICES[names[0]]
    return costs.product(rows, type, sum(MATRICES[name][1] for name in names), width, staged=True)


def _remembering(costs, layer, rows):
    """Writing the window, and the global entries and keys."""
    finishing = costs.steps(rows, 512, "rms_norm", "rotate") + costs.steps(rows, 512, "pack") * 2
    if layer not in _KV_SOURCES:
        return finishing
    compressor = costs.product(rows, Type.F16, 512 if layer == DECODER_FROM else 1024, WIDTH)
    return finishing * 3 + compressor + costs.product(rows, Type.F16, 128, 512)
