"""Finding, checking and opening a GPU, and what its failures look like."""

from pathlib import Path

import pytest
from fake_gpu import bench

from haloq.worker.devices import arena, opening, runtime
from haloq.worker.devices.choice import choose_backend
from haloq.worker.errors import BackendError
from haloq.worker.settings import EngineSettings
from haloq.worker.tools.doctor import self_test


def choose(backend="hip", **settings):
    return choose_backend(EngineSettings(Path("model.gguf"), backend=backend, **settings))


def test_auto_takes_the_gpu_and_reads_its_limit(gpu):
    choice = choose("auto")
    assert (choice.name, choice.reason) == ("hip", "GPU 0 is a gfx1151 at 0000:c5:00.0")
    assert choice.gpu.memory_limit_bytes == 100 * 2**30
    assert choose("cpu").name == "cpu"


@pytest.mark.parametrize(
    ("lack", "reason"),
    [
        ("driver", "no gfx1151 GPU .* was found"),
        ("target", "only gfx90a"),
        ("index", "there is no GPU 1"),
        ("node", "--device /dev/kfd"),
        ("runtime", "HALOQ_HIP_LIBRARY names .*absent"),
    ],
)
def test_auto_says_why_it_took_the_cpu_and_hip_refuses(gpu, monkeypatch, tmp_path, lack, reason):
    root, index = Path(gpu["HALOQ_GPU_ROOT"]), int(lack == "index")
    if lack == "driver":
        monkeypatch.setenv("HALOQ_GPU_ROOT", str(tmp_path / "absent"))
    elif lack == "target":
        bench.write_driver_files(root, 2**30, target=90010)
    elif lack == "node":
        (root / "dev/kfd").unlink()
    elif lack == "runtime":
        monkeypatch.setenv("HALOQ_HIP_LIBRARY", str(tmp_path / "absent"))
    with pytest.raises(BackendError, match=reason) as refusal:
        choose("hip", gpu=index)
    automatic = choose("auto", gpu=index)
    assert automatic.name == "cpu" and automatic.reason.split(", and NVIDIA")[0] in str(refusal.value)


@pytest.mark.parametrize("place", ["lib/libamdhip64.so.7", "core-10.1/lib/libamdhip64.so.8"])
def test_the_runtime_is_found_under_rocm_path(monkeypatch, tmp_path, place):
    (tmp_path / place).parent.mkdir(parents=True)
    (tmp_path / place).touch()
    monkeypatch.delenv("HALOQ_HIP_LIBRARY", raising=False)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert runtime.find_runtime() == str(tmp_path / place)


def test_a_runtime_that_does_not_work_is_named(gpu, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_FAULT", "no-device")
    with pytest.raises(BackendError, match="hipInit: no ROCm-capable device"):
        opening.open_gpu(choose(), False)
    monkeypatch.setenv("HALOQ_HIP_LIBRARY", __file__)
    with pytest.raises(BackendError, match="the HIP runtime did not load"):
        opening.open_gpu(choose(), False)


def test_kernels_are_checked_once_for_each_driver_and_a_failure_refuses_the_gpu(gpu, monkeypatch):
    opening.open_gpu(choose(), False)
    monkeypatch.setenv("FAKE_GPU_FAULT", "skip:matmul_wide_Q2_K")
    opening.open_gpu(choose(), False)
    with (Path(gpu["HALOQ_GPU_ROOT"]) / "sys/class/kfd/kfd/topology/nodes/1/properties").open("a") as file:
        file.write("fw_version 99\n")
    for _ in range(2):
        with pytest.raises(BackendError, match="fails 2 of the kernel checks, the first being `matmul Q2_K"):
            opening.open_gpu(choose(), False)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("", "works"),
        ("no-register", "does not register"),
        ("stale-arena", "does not see"),
        ("slow-arena", "slow"),
    ],
)
def test_the_probe_falls_back_to_copies(gpu, monkeypatch, fault, reason):
    monkeypatch.setenv("FAKE_GPU_FAULT", fault)
    backend = opening.connect(choose(), False)
    probe = arena.probe_arena(backend)
    assert reason in probe.reason and probe.direct == (not fault)
    assert bool(backend.allocate_arena(4096).host_address) == probe.direct


@pytest.mark.parametrize(("lockable", "direct"), [(2**23, False), (None, True)])
def test_with_swap_slots_must_be_lockable(gpu, monkeypatch, lockable, direct):
    swaps = Path(gpu["HALOQ_GPU_ROOT"]) / "proc/swaps"
    swaps.parent.mkdir()
    swaps.write_text("Filename Type Size Used Priority\n/dev/zram0 partition 8388604 0 100\n")
    monkeypatch.setattr(arena, "lockable_bytes", lambda: lockable)
    assert arena.probe_arena(opening.connect(choose(), False)).direct == direct


@pytest.mark.parametrize(("fault", "message"), [("hang", "the GPU stalled"), ("error", "launch failure")])
def test_after_a_stall_or_an_error_every_call_fails_at_once(gpu, monkeypatch, fault, message):
    monkeypatch.setenv("HALOQ_GPU_STALL_SECONDS", "0.2")
    backend = opening.connect(choose(), False)
    tensor = backend.allocate(64)
    monkeypatch.setenv("FAKE_GPU_FAULT", fault)
    with pytest.raises(BackendError, match=message):
        for _ in range(10_000):  # the queue is bounded, so this notices without a wait
            backend.zero(tensor)
    with pytest.raises(BackendError, match=message):
        backend.allocate(64)


def test_a_bad_deadline_is_refused(gpu, monkeypatch):
    monkeypatch.setenv("HALOQ_GPU_STALL_SECONDS", "soon")
    with pytest.raises(BackendError, match="positive number of seconds"):
        opening.open_gpu(choose(), False)


def test_doctor_asks_for_a_newer_rocm(gpu, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_FAULT", "old-runtime")
    finding = next(self_test.check_gpu(choose()))
    assert finding.state == "warn" and "HIP 7.2" in finding.text and "ROCm 10" in finding.remedy
