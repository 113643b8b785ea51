"""Finding and opening NVIDIA's GPUs, and whole models through the CUDA host code."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
from fake_gpu import bench

from haloq.monitoring.machine import GpuMetrics
from haloq.worker.devices import lock, opening
from haloq.worker.devices.choice import choose_backend
from haloq.worker.engine.loading import preview_plan
from haloq.worker.errors import BackendError
from haloq.worker.files.gguf import open_gguf
from haloq.worker.memory.admission import watch
from haloq.worker.memory.admission.reading import Reading
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.models.families import read_layout
from haloq.worker.settings import EngineSettings
from support.engines import all_logits, engine_for, random_tokens
from support.machine import GIB
from support.models import tiny_model
from support.monitoring import values_of
from support.service import chat_lines


def choose(backend="cuda", **settings):
    return choose_backend(EngineSettings(Path("model.gguf"), backend=backend, **settings))


def with_gpus(card, *gpus):
    bench.nvidia_environment(Path(card["HALOQ_GPU_ROOT"]), gpus)


def test_auto_takes_the_card_and_the_index_counts_what_cuda_may_see(card, monkeypatch):
    with_gpus(card, (89, 24 * GIB), (90, 80 * GIB))
    assert choose("auto").reason == "GPU 0 is an NVIDIA Stand-in (compute capability 8.9)"
    assert choose(gpu=1).gpu.memory_limit_bytes == 80 * GIB
    assert choose(gpu=1).arithmetic != choose().arithmetic
    for visible in ("1", "GPU-0111,0"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert choose().gpu.capability == 90
    assert opening.connect(choose(), False).name == "cuda"


@pytest.mark.parametrize(
    ("lack", "reason"),
    [
        ("libcuda.so.1", "NVIDIA's driver library libcuda.so.1 was not found"),
        ("libnvidia-ml.so.1", "libnvidia-ml.so.1 was not found"),
        ("gpu", "no NVIDIA GPU was found"),
        ("visible", "CUDA_VISIBLE_DEVICES=-1"),
        ("index", "there is no NVIDIA GPU 1"),
        ("capability", r"capability 7.5\), but 8.0"),
    ],
)
def test_auto_says_why_it_took_the_cpu_and_cuda_refuses(card, monkeypatch, lack, reason):
    with_gpus(card, *[(75 if lack == "capability" else 89, GIB)] * (lack != "gpu"))
    (Path(card["HALOQ_GPU_ROOT"]) / "usr/lib" / lack).unlink(missing_ok=True)
    if lack == "visible":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    with pytest.raises(BackendError, match=reason) as refusal:
        choose(gpu=int(lack == "index"))
    automatic = choose("auto", gpu=int(lack == "index"))
    assert automatic.name == "cpu" and automatic.reason.split(", and ")[1] in str(refusal.value)


def test_a_command_without_the_driver_exits_with_2(haloq, tmp_path, model):
    options = ("--model", model, "--backend", "cuda")
    refusal = haloq("bench", *options, env={"HALOQ_GPU_ROOT": str(tmp_path)}, status=2).stderr
    assert "NVIDIA" in refusal and "libcuda.so.1" in refusal


def test_a_gpu_whose_device_takes_no_lock_is_locked_by_a_file(card, monkeypatch):
    gpu, lock_now = choose().gpu, lock.lock_now

    def in_a_sandbox(path):
        if path == gpu.node:
            raise OSError(errno.ENOLCK, "No locks available")
        return lock_now(path)

    monkeypatch.setattr(lock, "lock_now", in_a_sandbox)
    other = lock_now(lock._lock_file(gpu))
    with pytest.raises(BackendError, match="in use by another haloq engine"):
        lock.hold_gpu(gpu)
    os.close(other)
    lock.hold_gpu(gpu)


def test_a_spark_has_one_pool_and_reads_its_experts_in_place(card):
    with_gpus(card, (121, 0))
    settings = EngineSettings(tiny_model("granitemoe"), backend="cuda")
    assert preview_plan(settings, None, None).host is None
    assert opening.open_gpu(choose(), False).allocate_arena(4096).host_address


@pytest.mark.parametrize("schedule", ["", "eager-transfers"])
def test_any_mix_of_tiers_gives_the_resident_bits_but_a_removed_order_does_not(card, monkeypatch, schedule):
    model = tiny_model("granitemoe")
    all_bytes = Geometry(read_layout(open_gguf(model))).resident_bytes

    def run(gpu_share=1, ram_share=None):
        sizes = {"expert_cache_bytes": int(gpu_share * all_bytes)}
        sizes["host_expert_cache_bytes"] = ram_share and int(ram_share * all_bytes)
        with engine_for(model, backend="cuda", **sizes) as engine:
            loaded_bytes = engine.counters.expert_read_bytes
            logits = all_logits(engine, random_tokens(0, 9))
            return logits, engine.counters, engine.counters.expert_read_bytes - loaded_bytes

    resident, counters, read_bytes = run()
    assert not read_bytes and not counters.host_expert_slots
    monkeypatch.setenv("FAKE_GPU_FAULT", schedule)
    logits, counters, read_bytes = run(0.4)
    assert np.array_equal(logits, resident) and counters.expert_host_hits and not read_bytes
    logits, counters, read_bytes = run(0.2, 0.3)
    assert np.array_equal(logits, resident)
    assert read_bytes and 0 < counters.expert_host_hits < counters.expert_hits
    monkeypatch.setenv("FAKE_GPU_FAULT", "no-order")
    assert schedule or not np.array_equal(run(0.4)[0], resident)


def test_ram_is_given_back_under_pressure_and_the_gpu_keeps_its_experts(card, monkeypatch):
    model = tiny_model("granitemoe")
    half = Geometry(read_layout(open_gguf(model))).resident_bytes // 2
    monkeypatch.setattr(watch, "POLL_SECONDS", 0)
    with engine_for(model, backend="cuda", expert_cache_bytes=half) as engine:
        calm, counters = all_logits(engine, random_tokens(0, 9)), engine.counters
        assert counters.host_expert_slots > 32 == counters.expert_slots
        monkeypatch.setattr(watch, "read_memory", lambda *_: Reading(0))
        engine.step()
        assert (counters.host_expert_slots, counters.expert_slots) == (2, 32)
        assert np.array_equal(all_logits(engine, random_tokens(0, 9)), calm)


def test_nvml_gives_the_metrics(card):
    assert values_of(GpuMetrics(choose().gpu).read()) == {
        "haloq_gpu_memory_size_bytes": 24 * GIB,
        "haloq_gpu_memory_used_bytes": 0,
        "haloq_gpu_busy_ratio": 0.87,
        "haloq_gpu_temperature_celsius": 61,
        "haloq_gpu_power_watts": 312.5,
    }
    with_gpus(card, (121, 0))
    assert "haloq_gpu_memory_used_bytes" not in values_of(GpuMetrics(choose().gpu).read())


def test_a_worker_on_three_tiers_outlives_failures_and_shares_its_gpu_with_nobody(
    haloq, card, redis_server, client, tmp_path, model
):
    fault_file, third = tmp_path / "fault", Geometry(read_layout(open_gguf(model))).resident_bytes // 3
    options = ("--backend", "cuda", "--expert-cache", third, "--host-expert-cache", third)
    worker = haloq.worker(
        redis_server.url, model, *options, env=card | {"FAKE_GPU_FAULT_FILE": str(fault_file)}
    )
    worker.wait_for("ready")
    assert "in use by another haloq engine" in haloq("bench", "--model", model, env=card, status=2).stderr

    def answers():
        batch = client.submit(chat_lines(2, logprobs=True, seed=1))
        client.wait(batch.id, timeout_seconds=200)
        return [result.body["choices"] for result in client.results(batch.id)]

    found = []
    for fault, report in {
        "allocation": "cuMemAlloc_v2: out of memory",
        "error": "launch failure (719)",
    }.items():
        fault_file.write_text(fault)
        found.append(answers())
        assert report in worker.stderr and not fault_file.exists()
    assert found == [answers()] * 2


@pytest.mark.slow
def test_doctor_checks_a_card(haloq, card):
    report = haloq("doctor", env=card).stdout
    for part in (
        "compute capability 8.9",
        "NVIDIA 580",
        "24GiB of its own",
        "match the CPU",
        "from pinned RAM",
    ):
        assert part in report


def test_doctor_fails_a_card_that_it_cannot_use(haloq, card):
    with_gpus(card, (75, 8 * GIB))
    assert "8.0 or later is needed" in haloq("doctor", env=card, status=1).stdout
