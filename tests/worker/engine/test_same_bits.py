"""A request's logits do not depend on what runs beside it, or on how its work is cut up."""

from functools import cache

import numpy as np
import pytest

from haloq.api.wire.errors import RequestError
from support.engines import (
    Alarm,
    all_logits,
    engine_for,
    finish,
    interrupt,
    plain_trace,
    prompt_tree,
    random_tokens,
    trace,
    traced_job,
)
from support.variants import VARIANTS, variant

FAMILIES = ("llama", "granite", "v4.1", "v4")
# Around the edges of key tiles, pages, row tiles and the experts' batches. The answers cross some too.
LENGTHS = (1, 2, 62, 65, 127, 254, 513, 1021)


def edge_jobs():
    return [traced_job(length, random_tokens(length, length), 5) for length in LENGTHS]


@cache
def traces_alone(name, exact):
    with engine_for(variant(name), exact=exact) as engine:
        return {job.id: trace(job) for job in edge_jobs() if finish(engine, job)}


@pytest.mark.parametrize(
    ("name", "exact"), [*((name, False) for name in FAMILIES), ("granite", True), ("v4.1", True)]
)
@pytest.mark.parametrize(
    ("sweep_tokens", "max_sequences", "threads"),
    [(4096, 8, 2), (97, 3, 1), pytest.param(1, 8, 3, marks=pytest.mark.slow)],
)
def test_shuffled_batches_sweep_sizes_and_threads(name, exact, sweep_tokens, max_sequences, threads):
    jobs = edge_jobs()
    np.random.default_rng(sweep_tokens).shuffle(jobs)
    settings = {"sweep_tokens": sweep_tokens, "max_sequences": max_sequences, "threads": threads}
    with engine_for(variant(name), exact=exact, **settings) as engine:
        finish(engine, *jobs)
    assert {job.id: trace(job) for job in jobs} == traces_alone(name, exact)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_trees_of_prompts_that_arrive_at_any_time(name, seed):
    random = np.random.default_rng([seed, VARIANTS.index(name)])
    prompts = prompt_tree(random, 5, 260)
    jobs = [traced_job(index, prompt, 3, 1 + (index == 1)) for index, prompt in enumerate(prompts)]
    with engine_for(variant(name), sweep_tokens=int(random.integers(30, 300)), max_sequences=4) as engine:
        for job in jobs:
            engine.submit(job)
            for _ in range(random.choice([0, 0, 1, 4])):
                engine.step()
        finish(engine)
        assert engine.counters.prefill_tokens + engine.counters.cached_tokens == sum(map(len, prompts))
        for job in jobs:
            assert trace(job) == plain_trace(engine, job)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name.startswith("v4.1")])
def test_pruning_saves_work_and_changes_no_bit(name):
    tokens, logits, rows = random_tokens(0, 600), [], []

    def count_rows(kind, _layer, positions, chosen):
        rows[-1] += len(positions) * (kind == "experts")
        return chosen

    with engine_for(variant(name), sweep_tokens=555) as engine:
        engine.model.overseer = count_rows
        for engine.model.pruning in (True, False):
            rows.append(0)
            logits.append(all_logits(engine, tokens, first=590))
    assert np.array_equal(*logits)
    assert rows[0] < 0.7 * rows[1]


@pytest.mark.parametrize("name", ["llama", "granite"])
@pytest.mark.parametrize("layers", [1, 2])
def test_a_llamas_last_layer_is_pruned_and_changes_no_bit(name, layers):
    tokens, logits, rows = random_tokens(0, 700), [], []

    def count_rows(_kind, layer, positions, chosen):
        rows[-1] += len(positions) * (layer == layers - 1)
        return chosen

    # The first sweep has two tiles, and no row that wants logits.
    with engine_for(variant(name, layers=layers), sweep_tokens=555) as engine:
        engine.model.overseer = count_rows
        for engine.model.pruning in (True, False):
            rows.append(0)
            logits.append(all_logits(engine, tokens, first=690))
    assert np.array_equal(*logits)
    assert name == "llama" or rows == [10, 700]


@pytest.mark.parametrize("name", FAMILIES)
def test_questions_on_one_document_compute_it_once_also_when_they_come_late(name):
    document = random_tokens(0, 300)
    jobs = [traced_job(n, [*document, n, *random_tokens(n, 9)], 3, choices=1 + n % 2) for n in range(4)]
    with engine_for(variant(name), sweep_tokens=128) as engine:
        outcomes = finish(engine, *jobs[:3]) | finish(engine, jobs[3])
        assert [outcomes[job.id].cached_tokens for job in jobs] == [0, 300, 300, 300]
        assert (engine.counters.prefill_tokens, engine.counters.cached_tokens) == (340, 900)
        assert [trace(job) for job in jobs] == [plain_trace(engine, job) for job in jobs]


@pytest.mark.parametrize("share_of_reach", [0, 0.1, 0.7, 1])
def test_a_late_prompt_forks_only_where_pruning_has_skipped_nothing(share_of_reach):
    document = random_tokens(0, 400)
    with engine_for(variant("v4.1"), sweep_tokens=100) as engine:
        engine.submit(traced_job("leader", document, 1))
        engine.step()
        shared = 100 + int(share_of_reach * engine.model.pruning_reach)
        outcomes = finish(engine, late := traced_job("late", [*document[:shared], 511 - document[shared]]))
        assert trace(late) == plain_trace(engine, late)
    assert outcomes["late"].cached_tokens == (shared if share_of_reach == 1 else 0)


def leader_follower_and_strangers():
    document = random_tokens(0, 130)
    prompts = {"before": random_tokens(1, 40), "leader": [*document, 1, 2], "follower": [*document, 3, 4]}
    return [
        traced_job(name, prompt, 2) for name, prompt in (prompts | {"after": random_tokens(2, 150)}).items()
    ]


@cache
def undisturbed(name):
    with engine_for(variant(name)) as engine:
        finish(engine, *(jobs := leader_follower_and_strangers()))
    return {job.id: trace(job) for job in jobs}


# The number of a tile in the first sweep. V4.1's seventh is in the layers that prune.
MOMENTS = [("llama", 2), ("granite", 2), ("v4", 3), ("v4.1", 1), ("v4.1", 7)]


@pytest.mark.parametrize(("name", "moment"), MOMENTS)
@pytest.mark.parametrize(
    "victims", [["before"], ["leader"], ["follower"], ["before", "leader", "after"]], ids=str
)
def test_a_cancel_inside_a_sweep_leaves_the_others_as_they_were(name, moment, victims):
    jobs, alarm = leader_follower_and_strangers(), Alarm()
    with engine_for(variant(name), alarm) as engine:
        alarm.set(moment, lambda: [engine.cancel(victim) for victim in victims])
        outcomes = finish(engine, *jobs)
    assert set(outcomes) == {job.id for job in jobs} - set(victims)
    for job in jobs:
        assert trace(job) == ([[]] if job.id in victims else undisturbed(name)[job.id])


@pytest.mark.parametrize("moment", [1, 2])  # as it stores all keys, and as it finishes the wanted rows
def test_a_cancel_inside_a_llamas_last_layer_leaves_the_others_as_they_were(moment):
    jobs, alarm = leader_follower_and_strangers(), Alarm()
    with engine_for(variant("granite", layers=1), alarm) as engine:
        alarm.set(moment, lambda: engine.cancel("before"))
        assert set(finish(engine, *jobs)) == {"leader", "follower", "after"}
        assert [trace(job) for job in jobs] == [[[]], *(plain_trace(engine, job) for job in jobs[1:])]


@pytest.mark.parametrize(("name", "moment"), MOMENTS)
def test_an_engine_goes_on_after_a_sweep_was_broken_off(name, moment):
    jobs, alarm = leader_follower_and_strangers(), Alarm()
    with engine_for(variant(name), alarm) as engine:
        alarm.set(moment, interrupt)
        with pytest.raises(InterruptedError):
            finish(engine, *jobs)
        finish(engine)
    assert {job.id: trace(job) for job in jobs} == undisturbed(name)


@pytest.mark.parametrize("name", FAMILIES)
def test_cancelling_the_only_job_ends_its_sweep_at_once(name):
    with engine_for(variant(name), alarm := Alarm(), sweep_tokens=2048) as engine:
        alarm.set(2, lambda: engine.cancel("long"))
        assert finish(engine, traced_job("long", random_tokens(0, 2000))) == {}
        assert engine.counters.progress == 2


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([], "empty"), ([512], "vocabulary"), ([-1], "vocabulary"), ([1] * 61, "65 tokens.*is 64")],
)
def test_a_job_that_cannot_run_is_refused_and_a_full_context_is_not(prompt, message):
    with engine_for(variant("v4.1"), context=64, max_sequences=1) as engine:
        with pytest.raises(RequestError, match=message):
            engine.submit(traced_job("bad", prompt, 4))
        assert list(finish(engine, traced_job("full", [1] * 60, 4))) == ["full"]
