"""Counts the shipped machine code's instructions and bytes at the shapes of DeepSeek V4.1 Flash Q2.

Only the first two layers of each grid run, so outputs are incomplete and operands may hold anything.
"""

import json
import os
import tempfile
from dataclasses import dataclass, fields, replace
from unittest import mock

import numpy as np

from haloq.native import Type, row_bytes
from haloq.worker.devices.check.operands import Operands

SIMDS = 80
CYCLES_PER_SECOND = 2.9e9
BYTES_PER_SECOND = 230e9  # others have measured 204 to 233 GB/s
INSTRUCTION_CACHE_BYTES = 32 * 1024
WMMA_CYCLES = 32
WMMA_MULTIPLIES = 16**3

WIDTH, HIDDEN_WIDTH = 5120, 2304
EXPERT_TYPES = (Type.IQ2_XXS, Type.IQ2_XXS, Type.Q2_K)
EXPERT_BYTES = 2 * HIDDEN_WIDTH * row_bytes(Type.IQ2_XXS, WIDTH) + WIDTH * row_bytes(Type.Q2_K, HIDDEN_WIDTH)
# The large dense matrices: their type, outputs and width, and the parts of a grouped one.
MATRICES = {
    "attn_q_a": (Type.Q8_0, 1280, WIDTH),
    "attn_q_b": (Type.Q8_0, 32768, 1280),
    "attn_kv": (Type.Q8_0, 512, WIDTH),
    "attn_output_a": (Type.Q8_0, 8192, 4096, 8),
    "attn_output_b": (Type.Q8_0, WIDTH, 8192),
    "ffn_gate_shexp": (Type.Q8_0, HIDDEN_WIDTH, WIDTH),
    "ffn_down_shexp": (Type.Q8_0, WIDTH, HIDDEN_WIDTH),
    "indexer.attn_q_b": (Type.F16, 4096, 1280),
    "engram_kv": (Type.F16, 25600, 6144),
}


@dataclass(frozen=True)
class Launch:
    """machine/counts.h says what each count means."""

    kernel: str
    code_bytes: int
    instructions: float
    cycles: float
    wmmas: float
    read_bytes: float
    written_bytes: float
    weight_bytes: float
    weight_loads: float
    weight_lines: float
    workgroups: float

    def times(self, factor):
        return replace(self, **{field.name: getattr(self, field.name) * factor for field in fields(self)[2:]})


def total(launches, name):
    return sum(getattr(launch, name) for launch in launches)


def useful_share(launches, multiplies):
    """Of all the counted cycles, staging included, those of WMMAs on rows that exist."""
    return multiplies / WMMA_MULTIPLIES * WMMA_CYCLES / total(launches, "cycles")


def share_of_memory_time(launches, weight_bytes):
    return total(launches, "cycles") / (SIMDS * CYCLES_PER_SECOND) / (weight_bytes / BYTES_PER_SECOND)


def count(backend, operation, *arguments):
    backend.wait(backend.fence())
    with tempfile.NamedTemporaryFile("r") as file, mock.patch.dict(os.environ, FAKE_GPU_COUNTS=file.name):
        operation(*arguments)
        backend.wait(backend.fence())
        return [Launch(**json.loads(line)) for line in file]


def count_product(backend, rows, type, outputs, width, parts=1):
    o = Operands(backend)
    weights = backend.allocate_arena(outputs * row_bytes(type, width)).view(type, outputs, width)
    out, x = o.empty(Type.F32, rows, outputs), o.empty(Type.F32, rows, parts * width)
    return count(backend, backend.matmul, out, x, weights)


def count_experts(backend, sizes):
    """One call, in which the experts have so many pairs each."""
    o, pairs = Operands(backend), sum(sizes)
    arena = backend.allocate_arena(len(sizes) * EXPERT_BYTES)
    parts = np.arange(3) * HIDDEN_WIDTH * row_bytes(Type.IQ2_XXS, WIDTH)
    matrices = o.addresses(arena.address + np.arange(len(sizes))[:, None] * EXPERT_BYTES + parts)
    out, x, weights = (o.empty(Type.F32, pairs, width) for width in (WIDTH, WIDTH, 1))
    listed, _, starts = o.grouped(np.arange(len(sizes)).repeat(sizes)[:, None], len(sizes))
    arguments = out, x, weights, listed, starts, matrices, 0, HIDDEN_WIDTH, *EXPERT_TYPES, 10
    return count(backend, backend.experts, *arguments)


def expert_sizes(tokens, experts, among=384):
    """The pairs of some experts if each token takes six at random."""
    return np.random.default_rng(0).binomial(tokens, 6 / among, experts).clip(1).tolist()
