"""Short forms of tests/benchmarks/cache_replay.py and simulation.py."""

import numpy as np
import pytest

from support.cache_replay import lru_misses, optimal_misses, policy_misses
from support.routing import Routing, Visit
from support.simulation import Load, Simulation

LAYERS, EXPERTS, USED, SLOTS = 6, 384, 6, 1400


@pytest.mark.parametrize("sequences", [1, 16, 128])
def test_the_policy_lies_between_lru_and_the_optimum_on_skewed_routing(sequences):
    routing, visits = Routing(LAYERS, EXPERTS, USED), []
    for wave in range(3):
        visits += [routing.sweep(layer, {wave: 8192}) for layer in range(LAYERS)]
        for _ in range(40):
            visits += routing.step({(wave, each): wave + each % 2 for each in range(sequences)})
    decode = np.array([not visit.sweep for visit in visits])
    ours = policy_misses(visits, LAYERS, EXPERTS, USED, SLOTS)
    assert ours.sum() >= optimal_misses(visits, LAYERS, EXPERTS, SLOTS).sum()
    assert ours[decode].sum() < 0.9 * lru_misses(visits, EXPERTS, SLOTS)[decode].sum()


def test_repeated_sweeps_hit_where_lru_never_does():
    visits = [Visit(layer, np.arange(EXPERTS), np.full(EXPERTS, 500), True) for layer in range(LAYERS)] * 4
    assert (lru_misses(visits, EXPERTS, SLOTS) == EXPERTS).all()
    last_sweep = policy_misses(visits, LAYERS, EXPERTS, USED, SLOTS)[-LAYERS:]
    assert last_sweep.sum() <= LAYERS * EXPERTS - SLOTS + EXPERTS


def test_simulated_batches_beat_one_request_at_a_time():
    load = Load(prompt_tokens=500, answer_tokens=(8, 16))
    alone, together = Simulation(max_sequences=1).run(load, 4), Simulation().run(load, 64)
    assert together.requests_per_hour > 1.5 * alone.requests_per_hour
    assert together.disk_bytes_per_token < alone.disk_bytes_per_token / 3
