"""The host runtime under each vendor's calls: graphs, transfers, counts and the profile."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from fake_gpu import bench

from haloq.native import CpuBackend, Type

VENDORS = ("hip", "cuda")

_ENGINES = {"hip": "shim", "cuda": "sm_80"}


def floats(backend, *values):
    tensor = backend.allocate(4 * len(values)).view(Type.F32, 1, len(values))
    backend.upload(tensor, np.array(values, np.float32))
    return tensor


def doubling(backend, x, y):
    backend.start_recording()
    backend.scale(x, 2)
    backend.copy([(y, x)])
    return backend.stop_recording()


@pytest.fixture(params=["cpu", *VENDORS])
def any_backend(request):
    return CpuBackend(1) if request.param == "cpu" else bench.backend(_ENGINES[request.param])


@pytest.mark.parametrize("graphs", [True, False])
def test_a_recording_runs_only_when_it_is_replayed(any_backend, graphs):
    backend = any_backend
    backend.graphs = graphs
    x, y = floats(backend, 1, 2), floats(backend, 0, 0)
    graph = doubling(backend, x, y)
    assert graph.launches == 2 and backend.download(x).tolist() == [[1, 2]]
    backend.replay(graph)
    backend.graphs = not graphs
    backend.replay(graph)
    assert backend.download(y).tolist() == [[4, 8]]


def test_only_launches_can_be_recorded(any_backend):
    backend, x = any_backend, floats(any_backend, 1)
    backend.start_recording()
    for call in (
        lambda: backend.upload(x, np.zeros(1, np.float32)),
        lambda: backend.download(x),
        lambda: backend.wait(0),
        backend.fence,
        backend.start_recording,
    ):
        with pytest.raises(RuntimeError, match="only launches"):
            call()
    backend.allocate(64)  # and its release, as the collector may do at any time
    graph = backend.stop_recording()
    backend.replay(graph)
    assert graph.launches == 0 and backend.download(x).tolist() == [[1]]
    with pytest.raises(ValueError, match="another back end's"):
        bench.backend("shim").replay(graph)


@pytest.mark.parametrize("name", VENDORS)
def test_a_replay_is_one_launch_and_one_wait_and_a_profile_sees_its_kernels(name):
    backend = bench.backend(_ENGINES[name])
    x, y = floats(backend, 1), floats(backend, 0)
    graph, before = doubling(backend, x, y), backend.counts
    backend.replay(graph)
    backend.download(y)
    spent = {what: count - before[what] for what, count in backend.counts.items()}
    assert spent == {"launches": 0, "overlaps": 0, "replays": 1, "copies": 1, "transfers": 0, "waits": 1}
    backend.start_profile()
    backend.replay(graph)
    backend.scale(x, 2)
    profile = backend.stop_profile()  # the stand-in's clock gives each launch a millisecond
    assert profile == {"scale": (2, pytest.approx(2e-3)), "copy": (1, pytest.approx(1e-3))}


@pytest.mark.parametrize("name", VENDORS)
@pytest.mark.parametrize("schedule", ["", "eager-transfers"])
def test_transfers_and_work_are_ordered_without_the_host(name, schedule, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_FAULT", schedule)
    backend = bench.backend(_ENGINES[name])
    slot, total, pinned = floats(backend, 1), floats(backend, 0), backend.allocate_pinned(8)
    (ctypes.c_float * 2).from_address(pinned.host_address)[:] = 10, 100
    for offset in (0, 4):
        backend.add(total, slot, 1)
        span = np.array([[slot.address, pinned.host_address + offset, 4]])
        backend.order_after_transfer(backend.transfer(span, True, backend.fence()))
    backend.add(total, slot, 1)
    assert backend.counts["waits"] == 0 and backend.download(total).tolist() == [[111]]


def test_any_thread_may_use_a_cuda_backend():
    backend = bench.backend("sm_80")
    assert (backend.name, backend.compute_capability, backend.compute_units) == ("cuda", 89, 20)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: backend.download(floats(backend, 3)).tolist()).result() == [[3]]


def test_the_compilers_log_is_in_the_error(monkeypatch):
    monkeypatch.setenv("FAKE_GPU_FAULT", "compile")
    with pytest.raises(Exception, match=r"did not take the kernels: .*\nptxas: no good"):
        bench.backend("sm_80", code_object=Path(__file__))


def test_our_prototypes_agree_with_nvidias_header():
    folder = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"
    if not (folder / "cuda.h").exists():
        pytest.skip("needs cuda.h, from the CUDA toolkit")
    options = ("-std=c++20", "-fsyntax-only", "-DCUDA", "-I", folder, "-iquote", bench.NATIVE)
    subprocess.run(["g++", *options, bench.HERE / "prototypes.cpp"], check=True)
