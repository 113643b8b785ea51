"""The scheduler's bookkeeping, without a model."""

import itertools
from contextlib import suppress

import numpy as np
import pytest

from haloq.api.wire.errors import RequestError
from haloq.worker.engine import engine as engine_module
from support.bookkeeping import KINDS, PAGE_TOKENS, Bookkeeping, logits_after
from support.engines import digest, finish, prompt_tree, random_tokens, trace, traced_job

pytestmark = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(engine_module, "_PAUSED_SECONDS", 0)


class StopError(Exception):
    pass


def assert_answered(job):
    assert trace(job) == [
        [digest(logits_after([*job.prompt, *choice.tokens[:n]])[0]) for n in range(job.max_tokens)]
        for choice in job.choices
    ]


def random_load(kind, seed, troubled):
    """Trees of prompts arrive at random. Trouble cancels jobs, breaks off sweeps and takes memory."""
    random = np.random.default_rng(seed)
    jobs = [
        traced_job(
            index,
            prompt,
            int(random.choice([1, 2, 5, 20])),
            random.choice([1, 1, 2, 4]),
            fork_points=tuple(random.integers(200, size=random.integers(2)).tolist()),
        )
        for index, prompt in enumerate(prompt_tree(random, 14, 100))
    ]
    unsent, running, outcomes = list(jobs), set(), []

    def trouble():
        if troubled and running and random.random() < 0.02:
            books.engine.cancel(cancelled := random.choice(sorted(running)))
            running.remove(cancelled)
        if troubled and random.random() < 0.02:
            raise StopError

    sizes = {"max_sequences": random.choice([1, 3, 64]), "sweep_tokens": int(random.choice([13, 64, 500]))}
    books = Bookkeeping(kind, sweep_cost=random.choice([1, 16]), on_progress=trouble, **sizes)
    least = max(books.pool.shape.pages(len(job.prompt) + job.max_tokens - 1) for job in jobs)
    limit = books.limit = least + int(random.choice([0, *random.integers(2 * least, size=4), 1000]))
    for step in itertools.count():
        assert step < 20_000, "the engine makes no progress"
        while unsent and random.random() < 0.5:
            running.add(unsent[0].id)
            books.engine.submit(unsent.pop(0))
        if troubled and random.random() < 0.1:
            books.limit = random.choice([limit, random.integers(limit)])
        with suppress(StopError):
            for outcome in books.engine.step():
                running.remove(outcome.job.id)
                outcomes.append(outcome)
            trouble()
        assert max(books.most_used, books.pool.used) <= limit
        assert len(books.admission.running) <= sizes["max_sequences"]
        if not unsent and books.engine.idle:
            break
    assert not running
    for outcome in outcomes:
        assert_answered(outcome.job)
    books.assert_nothing_is_left()
    if not troubled:
        counters = books.counters
        assert counters.cached_tokens == sum(outcome.cached_tokens for outcome in outcomes)
        assert counters.prefill_tokens + counters.cached_tokens == sum(len(job.prompt) for job in jobs)
        assert counters.decode_tokens == sum(job.max_tokens * len(job.choices) for job in jobs)


@pytest.mark.parametrize("troubled", [False, True])
@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 500), marks=pytest.mark.slow)], ids=["short", "long"]
)
def test_a_random_load_is_answered_within_the_pages_and_leaks_none(kind, seeds, troubled):
    for seed in seeds:
        print("seed", seed)
        random_load(kind, seed, troubled)


@pytest.mark.parametrize("spare_pages", range(8))
def test_forking_from_a_running_prompt_keeps_within_the_pages(kind, spare_pages):
    prompt, books = random_tokens(0, 4 * PAGE_TOKENS + 1), Bookkeeping(kind, sweep_tokens=4 * PAGE_TOKENS)
    books.limit = books.pool.shape.pages(len(prompt) + 39) + 3 + spare_pages
    books.engine.submit(traced_job("first", prompt, 40))
    books.engine.step()
    finish(books.engine, traced_job("second", prompt, 40))
    assert books.most_used <= books.limit


@pytest.mark.parametrize("max_sequences", [1, 4, 64])
def test_a_document_with_ten_questions_is_computed_once(kind, max_sequences):
    document, books = random_tokens(0, 1000), Bookkeeping(kind, max_sequences=max_sequences)
    jobs = [traced_job(n, [*document, n, *random_tokens(n, 19)], 1) for n in range(10)]
    outcomes = finish(books.engine, *jobs)
    assert books.model.computed_tokens == 1000 + 10 * 20
    assert [outcomes[job.id].cached_tokens for job in jobs] == [0] + [1000] * 9


@pytest.mark.parametrize(("length", "max_sequences"), [(9, 2), (9, 64), (300, 1), (300, 2), (300, 64)])
def test_choices_share_their_prompt(kind, length, max_sequences):
    books = Bookkeeping(kind, max_sequences=max_sequences)
    finish(books.engine, traced_job(0, random_tokens(0, length), 1, choices=5))
    assert books.model.computed_tokens == length - 1 + 5


def test_sequences_that_share_a_document_share_its_pages(kind):
    document, books = random_tokens(0, 100 * PAGE_TOKENS), Bookkeeping(kind)
    books.limit = 100 + 10 * books.pool.shape.pages(PAGE_TOKENS)
    finish(books.engine, *(traced_job(n, [*document, n], 8) for n in range(10)))
    assert books.counters.admission_waits == 0


def test_work_waits_while_memory_is_short_and_goes_on_afterwards(kind):
    books, jobs = Bookkeeping(kind), [traced_job(n, random_tokens(n, 100), 30) for n in range(2)]
    books.engine.submit(jobs[0])
    books.engine.step()
    books.limit = 1
    books.engine.submit(jobs[1])
    assert [outcome.job for _ in range(100) for outcome in books.engine.step()] == jobs[:1]
    assert books.pool.used == 0
    books.limit = books.pool.shape.pages(129)
    assert list(finish(books.engine)) == ["1"]


@pytest.mark.parametrize(("prompt_tokens", "answer_tokens"), [(1500, 1), (2, 12)], ids=["prompt", "answer"])
@pytest.mark.parametrize(("others_prompt", "others_answer"), [(10, 1), (10, 50), (200, 1), (200, 50)])
@pytest.mark.parametrize("sweep_cost", [1, 16])
def test_no_stream_of_other_jobs_starves_one(
    kind, prompt_tokens, answer_tokens, others_prompt, others_answer, sweep_cost
):
    books = Bookkeeping(kind, limit=150, max_sequences=8, sweep_cost=sweep_cost)
    job, numbers, finished = (
        traced_job("ours", random_tokens(0, prompt_tokens), answer_tokens),
        itertools.count(1),
        [],
    )
    for step in range(600):
        while len(books.admission.waiting) < 8:
            books.engine.submit(
                traced_job(n := next(numbers), random_tokens(n, others_prompt), others_answer)
            )
        if step == 3:
            books.engine.submit(job)
        finished += [outcome.job for outcome in books.engine.step()]
        if job in finished:
            return
    pytest.fail("the job never finished")


def test_a_sweep_carries_many_prompts_and_a_step_many_answers(kind):
    books = Bookkeeping(kind, sweep_tokens=512)
    finish(books.engine, *(traced_job(n, random_tokens(n, 64), 10) for n in range(32)))
    assert (books.counters.sweeps, books.counters.decode_steps) == (4, 9)


@pytest.mark.parametrize("method", ["offer", "accept"])
def test_a_choice_that_fails_ends_only_its_job(kind, method):
    def refuse(*_):
        raise RequestError("no token fits the schema")

    books, prompt = Bookkeeping(kind), random_tokens(0, 100)
    bad, good = traced_job("bad", prompt, choices=3), traced_job("good", prompt)
    setattr(bad.choices[1], method, refuse)
    outcomes = finish(books.engine, bad, good)
    assert isinstance(outcomes["bad"].error, RequestError)
    assert outcomes["good"].error is None
    assert_answered(good)
    books.assert_nothing_is_left()
