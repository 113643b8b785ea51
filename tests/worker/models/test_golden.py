"""The forward passes against outputs that other people's code computed."""

import numpy as np
import pytest

from haloq.worker.engine.job import Job
from haloq.worker.tools.benchmark import GreedyChoice
from support.engines import all_logits, engine_for, finish
from support.golden import CRITERIA, check_golden, expected_of, golden_model

DEEPSEEKS = ("deepseek41", "deepseek4")


# Test C is for 16-bit matrix inputs, and the CPU's are 8-bit. V4 has no outputs with cache rounding.
@pytest.mark.parametrize(
    ("architecture", "test"),
    [*(("deepseek41", test) for test in "ABDEF"), ("deepseek4", "A"), ("deepseek4", "D")],
)
def test_logits_and_choices_are_within_the_tolerances(architecture, test):
    print(check_golden(architecture, test))


@pytest.mark.parametrize("architecture", DEEPSEEKS)
def test_small_sweeps_pass_test_a(architecture):
    check_golden(architecture, "A", ["long"], sweep_tokens=37)


@pytest.mark.parametrize("architecture", DEEPSEEKS)
def test_a_pruned_prefill_gives_the_last_row(architecture):
    tokens, expected = (expected_of(architecture)[f"long.{key}"] for key in ("tokens", "exact.logits"))
    with engine_for(golden_model(architecture), exact=True, sweep_tokens=100) as engine:
        last = all_logits(engine, tokens, first=len(tokens) - 1)
    assert np.abs(last - expected[-1:]).max() <= CRITERIA["A"].largest_error


@pytest.mark.parametrize("architecture", DEEPSEEKS)
def test_greedy_decoding_gives_the_stored_text(architecture):
    stored = expected_of(architecture)
    prompt, answer = np.split(stored["text.tokens"].astype(np.int32), [stored["text.prompt_length"].item()])
    choice = GreedyChoice(len(answer))
    with engine_for(golden_model(architecture), exact=True) as engine:
        finish(engine, Job("text", prompt, len(answer), [choice]))
    assert choice.tokens == answer.tolist()
