"""Adds up the work of a prompt and of a decode step, with the waits for the disk and the host.

Times are pairs, as `Machine.seconds` gives them.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from benchmarks.gpu import model
from benchmarks.gpu.machines import Machine, Work
from benchmarks.gpu.model import DECODER_FROM, ENGRAM_LAYERS, LAYERS
from fake_gpu.counting import EXPERT_BYTES, WIDTH

READ_SECONDS = EXPERT_BYTES / 6.4e9  # of one expert. Others measured that rate, into registered memory
ENGRAM_ROWS_PER_SECOND = 300_000  # assumed: 32 reads at a time, of about 100 microseconds each
ENGRAM_ROWS = 48  # of a token

# Measured beside an H200, and never taken to be hidden.
_HOST_SECONDS_A_PROMPT_TOKEN = 0.6 / 32768
_HOST_SECONDS_A_STEP, _HOST_SECONDS_A_SEQUENCE = 1.15e-3, 36e-6
_CACHE_SECONDS_A_STEP = 6e-3  # the slowest that was measured of the expert cache's own work


class Setting(NamedTuple):
    machine: Machine
    experts: int  # in a layer
    cached_share: float
    sweep_tokens: int
    tile_rows: int


def prefill(costs, setting, context):
    """The seconds of each part for one prompt, and all its work. From layer 20 on, only a suffix goes on."""
    parts, all_work = defaultdict(lambda: np.zeros(2)), Work()
    ahead = np.zeros(2)  # seconds that the disk has had for Engram's rows
    for layer in range(LAYERS):
        tokens = context if layer < DECODER_FROM else 1 + (LAYERS - 1 - layer) * 127
        work = _layer_of_prompt(costs, setting, layer, tokens, context)
        all_work = sum(work.values(), all_work)
        own = {name: setting.machine.seconds(each) for name, each in work.items()}
        # A layer's experts are read while the GPU works on it or on the layer before. Engram's rows are asked
        # for at the start of a sweep, and have what is left of the disk's time, until their own tile.
        sweep = min(tokens, setting.sweep_tokens)
        misses = model.touched(sweep, setting.experts) * (1 - setting.cached_share) * tokens / sweep
        spare = sum(own.values()) - misses * READ_SECONDS
        own["waiting for experts"] = np.maximum(-spare, 0)
        in_tiles = np.maximum(spare - own["experts"], 0)
        ahead += in_tiles
        if layer in ENGRAM_LAYERS and setting.cached_share < 1:
            ahead -= context * ENGRAM_ROWS / len(ENGRAM_LAYERS) / ENGRAM_ROWS_PER_SECOND
            own["waiting for Engram rows"] = np.maximum(-ahead, 0)
        ahead = np.maximum(ahead, 0) + np.maximum(spare, 0) - in_tiles
        for name, time in own.items():
            parts[name] += time
    parts["the host"] += context * _HOST_SECONDS_A_PROMPT_TOKEN
    return parts, all_work


def _layer_of_prompt(costs, setting, layer, tokens, context):
    rows = min(setting.tile_rows, 512 * math.ceil(tokens / 512), 2048)  # larger tiles are counted as several
    # The indexer's cost is linear in the position, so the mean position stands for all.
    position = context // 2 if layer < DECODER_FROM else context
    tile = model.dense(costs, layer, rows, position, one_sequence=True)
    work = {name: each * max(tokens / rows, 1) for name, each in tile.items()}
    if layer == DECODER_FROM:
        work["dense products"] += model.leaving(costs, layer, rows) * (context / rows)
    sweep = min(tokens, setting.sweep_tokens)
    return work | {"experts": _experts(costs, setting, sweep) * (tokens / sweep)}


def _experts(costs, setting, tokens):
    return model.routed_experts(costs, tokens, setting.experts, held_pairs=4 * setting.tile_rows)


def decode(costs, setting, sequences, context, hits=1.0):
    """The seconds of one step, and its work if every expert is in memory."""
    machine, work = setting.machine, model.head(costs, sequences)
    for layer in range(LAYERS):
        work = sum(model.dense(costs, layer, sequences, context, one_sequence=False).values(), work)
    experts = _experts(costs, setting, sequences)
    seconds = machine.seconds(work) + _HOST_SECONDS_A_STEP + sequences * _HOST_SECONDS_A_SEQUENCE
    if hits == 1:
        return seconds + LAYERS * machine.seconds(experts), work + experts * LAYERS
    alone = machine.seconds(costs.experts((1,)) + costs.steps(1, WIDTH, "add_experts"))
    used = round(model.touched(sequences, setting.experts))
    seconds += LAYERS * _streamed(machine.seconds(experts), alone, used, hits) + _CACHE_SECONDS_A_STEP
    return seconds + sequences * ENGRAM_ROWS / ENGRAM_ROWS_PER_SECOND, work + experts * LAYERS


def _streamed(all_seconds, alone_seconds, used, hits):
    """A layer's hits run while its misses are read in turn, and each miss then runs alone."""
    mean = np.zeros(2)
    for misses in range(used + 1):
        chance = math.comb(used, misses) * (1 - hits) ** misses * hits ** (used - misses)
        computing = all_seconds * (1 - misses / used) + misses * alone_seconds
        mean += chance * np.maximum(computing, misses * READ_SECONDS + bool(misses) * alone_seconds)
    return mean
