"""Whole models on the GPU."""

import numpy as np
import pytest

from haloq.worker.files.gguf import open_gguf
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.models.families import read_layout
from support.engines import all_logits, engine_for, finish, plain_trace, random_tokens, trace, traced_job
from support.golden import Overseer, check_golden
from support.models import ARCHITECTURES, DEEP_V41, WIRED_ARCHITECTURES, kept_model, tiny_model
from support.vision import FAMILIES, check_encoder

pytestmark = pytest.mark.gpu


def _jobs(lengths=(600, 1, 37, 300, 14)):
    return [
        traced_job(seed, random_tokens(seed, count), 7, identity=str(seed))
        for seed, count in enumerate(lengths)
    ]


def _expert_bytes(model):
    return Geometry(read_layout(open_gguf(model))).resident_bytes


@pytest.mark.parametrize(("architecture", "tests"), [("deepseek41", "ABCEF"), ("deepseek4", "AC")])
def test_the_reference_logits(choice, architecture, tests):
    for test in tests:
        print(test, check_golden(architecture, test, backend=choice.name)["long"])


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("architecture", FAMILIES)
def test_an_image_encoder(choice, architecture, exact):
    check_encoder(architecture, exact=exact, backend=choice.name)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *WIRED_ARCHITECTURES])
def test_with_the_cpus_choices_exact_logits_are_the_cpus(choice, architecture):
    """Where two candidates tie within rounding, a back end may choose the other, and logits then part."""
    model, tokens, choices = tiny_model(architecture), np.random.default_rng(0).integers(20, 500, 300), {}

    def note(kind, layer, positions, chosen):
        choices.setdefault((kind, layer), np.zeros((len(tokens), chosen.shape[1]), np.int32))[positions] = (
            chosen
        )
        return chosen

    with engine_for(model, exact=True) as cpu, engine_for(model, exact=True, backend=choice.name) as gpu:
        cpu.model.overseer, gpu.model.overseer = note, Overseer(choices, forced=True)
        expected = all_logits(cpu, tokens)
        assert np.abs(all_logits(gpu, tokens) - expected).max() < 2e-4
        assert min(gpu.model.overseer.agreement(kind) for kind in ("experts", "entries")) > 0.99


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *WIRED_ARCHITECTURES])
def test_bits_ignore_the_batch_the_chunks_the_graphs_the_tiers_and_a_resume(choice, architecture, tmp_path):
    model = tiny_model(architecture)
    with engine_for(model, backend=choice.name) as engine:
        finish(engine, *(jobs := _jobs()))
        expected = [trace(job) for job in jobs]
        assert engine.model.backend.counts["replays"]
        assert expected == [plain_trace(engine, job) for job in jobs]

    def traces(graphs=True, **settings):
        with engine_for(model, backend=choice.name, **settings) as engine:
            engine.model.backend.graphs = engine.model.backend.fuses_rows = graphs
            finish(engine, *(jobs := _jobs()))
        return [trace(job) for job in jobs]

    assert traces(graphs=False, sweep_tokens=23) == expected
    assert traces(max_sequences=1, sweep_tokens=130) == expected
    if read_layout(open_gguf(model)).experts:
        sizes = _expert_bytes(model) // 4, _expert_bytes(model) // 3 if choice.gpu.discrete else None
        assert traces(expert_cache_bytes=sizes[0], host_expert_cache_bytes=sizes[1]) == expected
    for steps in (2, 3):
        with engine_for(model, backend=choice.name, checkpoint_folder=tmp_path, sweep_tokens=200) as engine:
            engine.submit(_jobs()[0])
            for _ in range(steps):
                engine.step()
            engine.checkpoint()
    assert traces(checkpoint_folder=tmp_path) == expected


@pytest.mark.parametrize(("architecture", "tables"), [("granitemoe", 0), ("qwen35moe", 0), ("deepseek41", 2)])
def test_a_resident_step_is_one_wait_and_one_replay_between_its_reads(choice, architecture, tables):
    with engine_for(tiny_model(architecture), backend=choice.name) as engine:
        for job in _jobs():
            engine.submit(job)
        while engine.counters.decode_steps < 2:
            engine.step()
        before = engine.model.backend.counts
        engine.step()
        made = {name: count - before[name] for name, count in engine.model.backend.counts.items()}
    assert made["replays"] == 1 + tables and made["waits"] <= 1, made
    assert made["launches"] <= 2, made  # those two sample


@pytest.mark.slow
def test_three_tiers_give_the_resident_bits_at_the_real_widths(card):
    model = kept_model("deepseek41", **DEEP_V41 | {"expert_count": 128})

    def run(**sizes):
        with engine_for(model, backend=card.name, **sizes) as engine:
            finish(engine, *(jobs := _jobs((200, 1, 37))))
        return [trace(job) for job in jobs], engine.counters

    resident, counters = run()
    assert not counters.expert_misses and not counters.expert_host_hits
    tiered, counters = run(expert_cache_bytes=8 * 2**30, host_expert_cache_bytes=8 * 2**30)
    print(counters)
    assert counters.expert_hits > counters.expert_host_hits > 0 and counters.expert_misses
    assert tiered == resident
