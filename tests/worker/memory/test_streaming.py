"""Streaming changes no bit, and reads what it says."""

import numpy as np
import pytest

from haloq.worker.files.gguf import open_gguf
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.models.families import read_layout
from support import page_cache
from support.engines import all_logits, digest, engine_for, finish, random_tokens, trace, traced_job
from support.memory_cap import drop_from_page_cache
from support.models import granite, tiny_model

MODELS = {
    "granite": ("granitemoe", {}),
    "v4.1": ("deepseek41", {}),
    "v4 with uneven experts": ("deepseek4", {"tensor_types": {"blk.[23].ffn_*_exps": "Q4_K"}}),
}


@pytest.fixture(autouse=True)
def usage_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr("haloq.worker.engine.loading.cache_folder", lambda: tmp_path)


def cache_bytes(model, share):
    geometry = Geometry(read_layout(open_gguf(model)))
    return max(int(geometry.resident_bytes * share), geometry.least_bytes)


def bits_of_a_batch(model, share, **settings):
    """The long prompt's experts must come in order. Those of the answers come as they land."""
    with engine_for(model, expert_cache_bytes=cache_bytes(model, share), **settings) as engine:
        lengths = (800, 3, 40, 90)
        jobs = [
            traced_job(seed, random_tokens(seed, length), 6 + seed) for seed, length in enumerate(lengths)
        ]
        finish(engine, *jobs)
        logits = digest(all_logits(engine, random_tokens(9, 60)))
        assert (engine.counters.expert_misses == 0) == (share == 1)
    return [trace(job) for job in jobs], logits


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_the_same_at_any_cache_size(name):
    architecture, changes = MODELS[name]
    model = tiny_model(architecture, **changes)
    resident = bits_of_a_batch(model, 1)
    for share in (0, 0.05, 0.2, 0.6):
        assert bits_of_a_batch(model, share) == resident


@pytest.mark.slow
def test_logits_are_the_same_at_every_number_of_slots():
    model = tiny_model("granitemoe")
    resident = bits_of_a_batch(model, 1)
    for slots in range(2, 64):
        assert bits_of_a_batch(model, slots / 64) == resident


@pytest.mark.slow
def test_the_real_granite_gives_the_same_logits_streamed():
    assert bits_of_a_batch(granite(), 0.3, threads=2) == bits_of_a_batch(granite(), 1, threads=2)


@pytest.mark.parametrize("tokens", [2048, pytest.param(65_536, marks=pytest.mark.slow)])
def test_a_long_prompt_and_its_answer_are_the_same_streamed(tokens):
    model, traces = tiny_model("deepseek41", context_length=2**17), []
    for share in (1, 0.1):
        job = traced_job("long", random_tokens(0, tokens), 128)
        settings = {"context": tokens + 128, "sweep_tokens": tokens // 2, "threads": 2}
        with engine_for(model, expert_cache_bytes=cache_bytes(model, share), **settings) as engine:
            finish(engine, job)
        traces.append(trace(job))
    assert traces[0] == traces[1]


def test_a_cancel_while_experts_are_on_their_way_harms_nobody():
    model = tiny_model("granitemoe")
    expected = traced_job("kept", random_tokens(1, 700))
    with engine_for(model) as engine:
        finish(engine, expected)
    for reports in range(1, 12):
        countdown = []

        def cancel_soon(countdown=countdown):
            if countdown and countdown.pop() == 0:
                engine.cancel("cancelled")

        with engine_for(model, cancel_soon, expert_cache_bytes=cache_bytes(model, 0.2)) as engine:
            countdown += range(reports)
            assert not finish(engine, traced_job("cancelled", random_tokens(0, 1000)))
            kept = traced_job("kept", expected.prompt)
            finish(engine, kept)
        assert trace(kept) == trace(expected)


def test_bytes_read_agree_with_the_kernel_and_stay_out_of_the_page_cache():
    model = tiny_model("deepseek41", seed=77)
    if not page_cache.is_on_disk(model):
        pytest.skip("the temporary folder is in memory")
    with engine_for(model, expert_cache_bytes=cache_bytes(model, 0.3)) as engine:
        finish(engine, traced_job("first", random_tokens(0, 5)))  # whatever is imported late
        drop_from_page_cache(model)
        cached_before = page_cache.cached_bytes(model)  # the kernel may keep a few pages
        counters, kernel_before = engine.counters, page_cache.kernel_read_bytes()
        before = counters.expert_read_bytes + counters.engram_read_bytes
        finish(engine, *(traced_job(seed, random_tokens(seed, 200), 16) for seed in range(4)))
        kernel_bytes = page_cache.kernel_read_bytes() - kernel_before
        counted = counters.expert_read_bytes + counters.engram_read_bytes - before
    assert kernel_bytes == pytest.approx(counted, rel=0.02)
    assert page_cache.cached_bytes(model) <= cached_before < model.stat().st_size / 2 < counted


def test_ten_questions_compute_their_document_once_and_share_their_sweeps():
    model, document = tiny_model("deepseek41"), random_tokens(0, 3000)
    jobs = [traced_job(seed, np.concatenate([document, random_tokens(seed, 20)]), 8) for seed in range(1, 11)]
    settings = {"context": 4096, "sweep_tokens": 4096, "max_sequences": 16}
    with engine_for(model, expert_cache_bytes=cache_bytes(model, 0.5), **settings) as engine:
        outcomes = finish(engine, *jobs)
    assert engine.counters.prefill_tokens <= 3000 + 10 * 20
    assert sum(outcome.cached_tokens >= 3000 for outcome in outcomes.values()) == 9
    assert engine.counters.sweeps <= 3
    assert engine.counters.decode_steps == 7
