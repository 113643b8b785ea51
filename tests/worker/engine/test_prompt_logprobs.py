"""The log-probabilities of a prompt's own tokens."""

import numpy as np
import pytest

from support.engines import all_logits, engine_for, finish, random_tokens, trace, traced_job
from support.variants import variant

PROMPT = random_tokens(3, 150)


def scored(name, **fields):
    return traced_job(name, PROMPT, 2, choices=2, prompt_top_logprobs=3, **fields)


@pytest.mark.parametrize("name", ["granite", "v4.1"])
def test_they_are_the_models_whatever_is_cached_and_however_the_prompt_is_cut(name):
    with engine_for(variant(name), sweep_tokens=64) as engine:
        logits = all_logits(engine, PROMPT)[:-1].astype(float)
        plain, job = traced_job("plain", PROMPT, 2, choices=2, fork_points=(100,)), scored("scored")
        finish(engine, plain, job)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert trace(job) == trace(plain)
    for token, row, (own, top) in zip(PROMPT[1:], expected, job.prompt_logprobs, strict=True):
        assert own == pytest.approx(row[token], abs=1e-5)
        assert top == [(each, pytest.approx(row[each], abs=1e-5)) for each in np.argsort(-row)[:3]]


@pytest.mark.parametrize("steps", [1, 3])
def test_they_survive_a_checkpoint(tmp_path, steps):
    settings = {"sweep_tokens": 64, "checkpoint_folder": tmp_path}
    whole, resumed = scored("whole"), scored("resumed", identity="job")
    with engine_for(variant("v4.1"), **settings) as engine:
        finish(engine, whole)
        engine.submit(scored("broken", identity="job"))
        for _ in range(steps):
            engine.step()
        engine.checkpoint()
    with engine_for(variant("v4.1"), **settings) as engine:
        assert finish(engine, resumed)["resumed"].cached_tokens >= 64
    assert list(resumed.prompt_logprobs) == list(whole.prompt_logprobs)
    assert trace(resumed) == trace(whole)
