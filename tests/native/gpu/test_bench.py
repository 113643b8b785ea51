"""The stand-in catches what it is meant to catch, and the kernels run clean under its sanitizers."""

import ctypes
import subprocess
import sys

import pytest
from fake_gpu import bench

_OPEN = """
import pathlib, numpy as np
from haloq.native import Type
from haloq.worker.settings import EngineSettings
from haloq.worker.devices import opening
from haloq.worker.devices.check.operands import Operands
from haloq.worker.devices.choice import choose_backend
choice = choose_backend(EngineSettings(pathlib.Path(), backend="hip"))
"""
_OPERANDS = """
o = Operands(opening.connect(choice, False))
out, table = o.output(1, 32), o.empty(Type.F32, 3, 32)
def through(address):
    sorting = o.tensor([0]), o.tensor([[0, 1]]), o.addresses([[address] * 3])
    o.backend.experts(out, o.input(1, 32), o.input(1, 1), *sorting, 0, 3, *[Type.F32] * 3, 1)
"""
_MISTAKES = {
    "overrun": "o.backend.gather(out, table, o.tensor([3]))",
    "released": "through(o.backend.allocate(4096).address)",
    "unregistered": "host = np.zeros(4096); through(host.ctypes.data)",
}


def run(tmp_path, options, script):
    command = [
        sys.executable,
        bench.HERE / "run",
        "--root",
        tmp_path,
        *options,
        sys.executable,
        "-c",
        _OPEN + script,
    ]
    return subprocess.run(command, capture_output=True, text=True)


def test_every_kernel_is_clean_under_the_sanitizers(tmp_path, monkeypatch):
    monkeypatch.setenv("HALOQ_CACHE", str(tmp_path))
    done = run(tmp_path, ["--asan"], "print(opening.failures(opening.check_kernels(choice)))")
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr


@pytest.mark.parametrize(
    ("options", "mistake", "report"),
    [
        (["--asan"], "overrun", "AddressSanitizer"),
        (["--machine-code"], "overrun", "unknown or released"),
        (["--machine-code"], "released", "unknown or released"),
        ([], "released", "unknown or released"),
        ([], "unregistered", "unknown or released"),
    ],
)
def test_a_bad_address_is_a_fault(tmp_path, options, mistake, report):
    done = run(tmp_path, options, f"{_OPERANDS}{_MISTAKES[mistake]}\no.read(out)")
    assert done.returncode != 0 and report in done.stderr


def test_memory_starts_poisoned_and_work_waits_for_a_wait(backend):
    gpu = backend("shim")
    assert (gpu.download(gpu.allocate(100)) == 255).all()
    arena = gpu.allocate_arena(4096)
    seen = (ctypes.c_uint8 * 4096).from_address(arena.host_address)
    seen[5] = 1
    gpu.zero(arena)
    fence = gpu.fence()
    assert not gpu.reached(fence) and seen[5] == 1
    gpu.wait(fence)
    assert seen[5] == 0
