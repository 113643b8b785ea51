"""Whole models through the HIP host code and kernels."""

import numpy as np
import pytest
from fake_gpu import bench

from haloq.native._gpu import GpuBackend
from haloq.worker.devices import opening
from haloq.worker.files.gguf import open_gguf
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.models.families import read_layout
from support.engines import all_logits, engine_for, finish, plain_trace, random_tokens, trace, traced_job
from support.gguf_edits import with_scales
from support.golden import SEQUENCES, check_golden, golden_model, relative_error
from support.models import ARCHITECTURES, tiny_model
from support.variants import WIRED_VARIANTS, variant
from support.vision import FAMILIES, check_encoder

_GOLDEN = ("deepseek41", "deepseek4")


def smallest_cache(model):
    return {"expert_cache_bytes": Geometry(read_layout(open_gguf(model))).least_bytes}


@pytest.mark.parametrize("architecture", _GOLDEN)
@pytest.mark.parametrize(("test", "streamed"), [("A", True), ("C", False)])
def test_the_long_golden_sequence(gpu, architecture, test, streamed):
    cache = smallest_cache(golden_model(architecture)) if streamed else {}
    check_golden(architecture, test, ["long"], backend="hip", **cache)


@pytest.mark.parametrize(
    ("architecture", "test", "streamed"),
    [
        *((name, test, streamed) for name in _GOLDEN for test, streamed in (("A", False), ("C", True))),
        ("deepseek41", "B", False),
        ("deepseek41", "E", True),
    ],
)
def test_a_short_golden_sequence(gpu, architecture, test, streamed):
    cache = smallest_cache(golden_model(architecture)) if streamed else {}
    check_golden(architecture, test, ["window"], backend="hip", **cache)


@pytest.mark.parametrize("architecture", _GOLDEN)
def test_a_golden_sequence_on_the_machine_code(gpu, monkeypatch, tmp_path, architecture):
    for name, value in bench.environment("machine", tmp_path / "gpu").items():
        monkeypatch.setenv(name, value)
    check_golden(architecture, "C", ["window"], backend="hip")


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("architecture", "tests"), [("deepseek41", "ABCEF"), ("deepseek4", "AC")])
def test_every_golden_sequence(gpu, architecture, tests, streamed):
    cache = smallest_cache(golden_model(architecture)) if streamed else {}
    for test in tests:
        check_golden(architecture, test, SEQUENCES, backend="hip", **cache)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_model_agrees_with_the_cpu_and_gives_the_same_bits_in_any_batch(gpu, architecture):
    model, tokens = tiny_model(architecture), random_tokens(0, 20)
    with engine_for(model, exact=True) as cpu, engine_for(model, exact=True, backend="hip") as hip:
        assert relative_error(all_logits(hip, tokens), all_logits(cpu, tokens)) < 1e-4
    jobs = [traced_job(seed, random_tokens(seed, count), 3) for seed, count in enumerate((37, 1, 14))]
    with engine_for(model, backend="hip", sweep_tokens=23) as engine:
        finish(engine, *jobs)
        assert [trace(job) for job in jobs] == [plain_trace(engine, job) for job in jobs]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if "odd sizes" in name else pytest.mark.slow) for name in WIRED_VARIANTS],
)
def test_qwen_and_glm_do_so_too(gpu, name):
    sparse = {"index_ratio": 3, "index_top_k": 6} if name.startswith(("qwen4", "glm")) else {}
    model, tokens = variant(name, **sparse), random_tokens(0, 14)
    with engine_for(model, exact=True) as cpu, engine_for(model, exact=True, backend="hip") as hip:
        assert relative_error(all_logits(hip, tokens), all_logits(cpu, tokens)) < 1e-4
    jobs = [traced_job(seed, random_tokens(seed, count), 3) for seed, count in enumerate((14, 1))]
    with engine_for(model, backend="hip", sweep_tokens=11) as engine:
        finish(engine, *jobs)
        assert [trace(job) for job in jobs] == [plain_trace(engine, job) for job in jobs]


@pytest.mark.parametrize(
    "architecture",
    [
        "deepseek41",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("deepseek4", "qwen4exp", "glm5-next")),
    ],
)
def test_launches_that_run_side_by_side_do_not_need_each_other(card, monkeypatch, architecture):
    """The stand-in runs such a launch before the ones that it may pass."""
    monkeypatch.setattr(opening, "connect", lambda _, exact: bench.backend("sm_90a", exact))

    def run(overlaps):
        with engine_for(tiny_model(architecture), backend="cuda") as engine:
            engine.model.backend.overlaps_launches = overlaps
            finish(engine, *(jobs := [traced_job(n, random_tokens(n, n), 3) for n in (1, 11)]))
            return [trace(job) for job in jobs], engine.model.backend.counts["overlaps"]

    (together, overlaps), (in_turn, none) = run(True), run(False)
    assert together == in_turn and overlaps > none == 0


@pytest.mark.slow
def test_nvfp4_with_scales_keeps_its_precision(gpu, tmp_path):
    """The experts' inputs are then far below the range of 16-bit floats."""
    scaled, plain = with_scales(tiny_model("qwen3moe", weight_type="NVFP4", layers=2), tmp_path)
    tokens = random_tokens(0, 9)
    with engine_for(plain, exact=True) as cpu, engine_for(scaled, backend="hip") as hip:
        assert relative_error(all_logits(hip, tokens), all_logits(cpu, tokens)) < 0.01


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("architecture", FAMILIES)
def test_an_image_encoder(gpu, architecture, exact):
    check_encoder(architecture, exact=exact, backend="hip")


class WithoutWaits(GpuBackend):
    """Lets the expert cache refill a slot whose readers are still queued."""

    def wait(self, fence):
        pass

    def reached(self, fence):
        return True


class Watched(GpuBackend):
    """Notes the launches of experts, and when the host has learned of a layer's routing."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.events = []

    def experts(self, *arguments):
        self.events.append("experts")
        super().experts(*arguments)

    def download_during(self, tensor, work):
        values = super().download_during(tensor, work)
        self.events.append("routing")
        return values


def test_a_streamed_step_starts_its_hits_before_it_waits_and_launches_again_only_for_misses(gpu, monkeypatch):
    monkeypatch.setattr(opening, "GpuBackend", Watched)
    model = tiny_model("granitemoe")
    geometry = Geometry(layout := read_layout(open_gguf(model)))
    with engine_for(model, backend="hip", expert_cache_bytes=geometry.resident_bytes * 9 // 10) as engine:
        engine.submit(traced_job(0, random_tokens(0, 5), 12))
        events, steps = engine.model.backend.events, []
        while not engine.idle:
            events.clear()
            misses = engine.counters.expert_misses
            engine.step()
            steps.append((engine.counters.expert_misses > misses, events.copy()))
    only_hits = ["experts", "routing"] * len(layout.experts)
    assert {missed for missed, _ in steps} == {False, True}
    assert all(seen == only_hits for missed, seen in steps if not missed)
    assert all(seen[:2] == only_hits[:2] for _, seen in steps) and len(steps[0][1]) > len(only_hits)


def test_streaming_in_place_or_by_copies_changes_no_bit_but_a_removed_wait_does(gpu, monkeypatch, caplog):
    model = golden_model("deepseek41")

    def logits(**settings):
        with engine_for(model, backend="hip", **settings) as engine:
            return all_logits(engine, random_tokens(0, 9))

    resident = logits()
    assert np.array_equal(logits(**smallest_cache(model)), resident) and "copied" not in caplog.text
    with monkeypatch.context() as patch:
        patch.setattr(opening, "GpuBackend", WithoutWaits)
        assert not np.array_equal(logits(**smallest_cache(model)), resident)
    monkeypatch.setenv("FAKE_GPU_FAULT", "no-register")
    assert np.array_equal(logits(**smallest_cache(model)), resident) and "copied" in caplog.text
