"""A live call waits neither for a sweep nor for admission, and changes no bit."""

import itertools

import numpy as np
import pytest

from haloq.worker.engine import turns
from haloq.worker.files.gguf import open_gguf
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.models.families import read_layout
from support.bookkeeping import KINDS, PAGE_TOKENS, Bookkeeping, logits_after
from support.engines import (
    Alarm,
    digest,
    engine_for,
    finish,
    plain_trace,
    prompt_tree,
    random_tokens,
    trace,
    traced_job,
)
from support.models import tiny_model


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still unless a test gives it a pace."""

    class Clock:
        now, pace = 1.0, 0.0

        def monotonic(self):
            self.now += self.pace
            return self.now

    monkeypatch.setattr(turns, "time", clock := Clock())
    return clock


def assert_answered(job):
    assert trace(job) == [
        [digest(logits_after([*job.prompt, *choice.tokens[:n]])[0]) for n in range(job.max_tokens)]
        for choice in job.choices
    ]


@pytest.mark.parametrize(
    ("architecture", "streamed"),
    [
        ("llama", False),
        ("granitemoe", True),
        ("deepseek41", False),
        ("deepseek41", True),
        ("qwen35", False),
        ("glm5-next", True),
    ],
)
def test_a_live_call_ends_inside_the_sweep_that_it_met_with_the_same_bits(architecture, streamed):
    alarm, model = Alarm(), tiny_model(architecture)
    settings = {"max_sequences": 1, "live_sequences": 2}
    if streamed:
        settings["expert_cache_bytes"] = least_cache_bytes(model)
    with engine_for(model, alarm, **settings) as engine:
        long = traced_job("long", random_tokens(1, 700), 2)
        live = traced_job("live", np.r_[long.prompt[:40], random_tokens(2, 9)], 5, live=True)
        engine.submit(long)
        alarm.set(3, lambda: engine.submit(live))
        assert [outcome.job for outcome in engine.step()] == [live]
        assert len(long.choices[0].tokens) <= 1
        finish(engine)
        assert [trace(long), trace(live)] == [plain_trace(engine, long), plain_trace(engine, live)]


def least_cache_bytes(model):
    return Geometry(read_layout(open_gguf(model))).least_bytes


@pytest.mark.parametrize("kind", KINDS)
def test_a_live_call_takes_the_pages_of_a_batch_that_has_them_all(kind):
    books = Bookkeeping(kind, limit=KINDS[kind][0] + 200 // PAGE_TOKENS + 1, max_sequences=1, live_tokens=1)
    hog, live = (
        traced_job("hog", random_tokens(1, 100), 100),
        traced_job("live", random_tokens(2, 50), 1, live=True),
    )
    books.engine.submit(hog)
    books.engine.step()
    books.engine.submit(live)
    assert [outcome.job for outcome in books.engine.step()] == [live]
    finish(books.engine)
    assert_answered(hog)
    assert books.most_used <= books.limit


def test_endless_live_calls_leave_batches_a_tenth_of_the_time(clock):
    clock.pace = 0.25
    books = Bookkeeping("rewinding", sweep_cost=16.0, live_tokens=1)
    batch, live = traced_job("batch", [1, 2], 400), traced_job("live", [3, 4], 400, live=True)
    for job in (batch, live):
        books.engine.submit(job)
    for _ in range(400):
        books.engine.step()
    assert 30 <= len(batch.choices[0].tokens) <= 50


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(12))
def test_live_calls_that_come_and_go_at_any_moment_disturb_nothing(kind, seed, clock):
    random, clock.pace = np.random.default_rng(seed), seed % 3
    jobs = [
        traced_job(
            index,
            prompt,
            int(random.choice([1, 3, 20])),
            int(random.integers(1, 3)),
            live=random.random() < 0.4,
        )
        for index, prompt in enumerate(prompt_tree(random, 30, 120))
    ]
    coming, cancelled, ended = iter(jobs), set(), []

    def disturb():
        for job in itertools.islice(coming, int(random.random() < 0.3)):
            books.engine.submit(job)
        job = jobs[random.integers(len(jobs))]
        if (random.random() < 0.1 and job.choices[0].tokens) or random.random() < 0.02:
            cancelled.add(job)
            books.engine.cancel(job.id)
        ended.extend(books.engine.take_live_outcomes())

    longest = max(len(job.prompt) + job.max_tokens for job in jobs)
    limit = (longest // PAGE_TOKENS + 3) * int(random.choice([1, 2, 20]))
    books = Bookkeeping(kind, limit, 3, 64, random.choice([1.0, 16.0]), disturb, live_tokens=64)
    for job in coming:
        books.engine.submit(job)
        ended += books.engine.step()
    while not books.engine.idle:
        ended += books.engine.step()
    assert len({outcome.job for outcome in ended}) == len(ended)
    assert {outcome.job for outcome in ended} | cancelled == set(jobs)
    for outcome in ended:
        assert_answered(outcome.job)
    assert books.most_used <= limit
    books.assert_nothing_is_left()
