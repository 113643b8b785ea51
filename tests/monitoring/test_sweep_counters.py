from dataclasses import replace

import pytest

from support.engines import engine_for, finish, random_tokens, traced_job
from support.models import tiny_model


@pytest.mark.parametrize("architecture", ["llama", "deepseek41"])
def test_tokens_and_seconds_move_within_one_sweep_and_end_exact(architecture):
    watched, seen = [], []
    with engine_for(tiny_model(architecture), lambda: seen.extend(map(replace, watched))) as engine:
        watched.append(engine.counters)
        finish(engine, traced_job("one", random_tokens(1, 301), choices=2))
        within = [counters for counters in seen if counters.sweeps == 0]
        tokens = [counters.prefill_tokens for counters in within]
        assert tokens == sorted(tokens) and len(set(tokens)) >= 3
        assert within[0].prefill_seconds < within[-1].prefill_seconds < engine.counters.prefill_seconds
        assert tokens[-1] < engine.counters.prefill_tokens == 301
