"""How the kernels are built, and what they cost."""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from fake_gpu import bench, code_object, counting
from fake_gpu.counting import EXPERT_BYTES, HIDDEN_WIDTH, MATRICES, WIDTH

from haloq.native import row_bytes
from haloq.worker.devices.opening import code_object_path

# A part of the build, which is not installed.
compile_kernels = runpy.run_path(bench.NATIVE / "gpu" / "compile_kernels.py")["compile_kernels"]

_HAZARD = """
import sys, pathlib, numpy as np
from fake_gpu import bench
from haloq.worker.devices.check.operands import Operands
o = Operands(bench.backend("machine", code_object=pathlib.Path(sys.argv[1])))
square, row = o.random.integers(9, size=(16, 16)) * 1.0, o.random.integers(9, size=(1, 256)) * 1.0
x, y = o.tensor(square), o.tensor(row)
o.backend.scale(x, 5)
o.backend.gelu(y, False)
assert np.array_equal(o.read(x)[:, :5], (square @ square.T)[:, :5]), "wrong product"
assert np.array_equal(o.read(y)[0, :256:32], row.reshape(8, 32).sum(axis=1)), "wrong sum"
"""


def test_no_kernel_spills_or_needs_more_than_its_arguments():
    kernels = code_object.metadata(code_object_path())
    assert len(kernels) > 40 and not code_object.undefined_symbols(code_object_path())
    for name, kernel in kernels.items():
        extra = (
            ".vgpr_spill_count",
            ".sgpr_spill_count",
            ".private_segment_fixed_size",
            ".uses_dynamic_stack",
        )
        assert not any(kernel[key] for key in extra), name
        assert kernel[".wavefront_size"] == 32, name
        assert [argument[".value_kind"] for argument in kernel[".args"]] == ["by_value"], name


def test_the_shipped_code_is_what_the_sources_give_with_the_work_around(tmp_path):
    compile_kernels(sorted(bench.NATIVE.glob("gpu/kernels/*.hip")), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == code_object_path().read_bytes()


@pytest.mark.parametrize("work_around", [True, False])
def test_cross_lane_code_is_right_only_with_the_work_around(tmp_path, work_around):
    compile_kernels([bench.HERE / "hazards.hip"], tmp_path / "code", work_around)
    command = [sys.executable, "-c", _HAZARD, tmp_path / "code"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(bench.HERE.parent)}, capture_output=True, text=True
    )
    if work_around:
        assert done.returncode == 0, done.stderr
    else:
        assert "a WMMA ran with some lanes switched off" in done.stderr


def _hip_headers():
    folders = [Path(os.environ.get("ROCM_PATH", "/opt/rocm")) / "include", Path("/usr/include")]
    if triton := importlib.util.find_spec("triton"):
        folders.append(Path(triton.origin).parent / "backends/amd/include")
    return [folder for folder in folders if (folder / "hip/hip_runtime_api.h").exists()]


def test_our_prototypes_agree_with_amds_headers(tmp_path):
    if not _hip_headers() and not os.environ.get("CI"):
        pytest.skip("needs HIP's headers: ROCm, libamdhip64-dev or the triton package")
    assert _hip_headers()
    for folder in _hip_headers():
        options = (
            "-std=c++20",
            "-D__HIP_PLATFORM_AMD__",
            "-D__HIP_DISABLE_CPP_FUNCTIONS__",
            "-I",
            folder,
        )
        source = bench.HERE / "prototypes.cpp"
        subprocess.run(
            ["g++", *options, "-iquote", bench.NATIVE, source, "-o", tmp_path / "check"], check=True
        )
        subprocess.run([tmp_path / "check"], check=True)


def _assert_bound_by_memory(launches, weight_bytes):
    assert counting.share_of_memory_time(launches, weight_bytes) < 1
    assert counting.total(launches, "weight_bytes") == weight_bytes
    # Coalesced: the 32 lanes of a load ask for no more than half as many cache lines.
    assert counting.total(launches, "weight_lines") <= 16 * counting.total(launches, "weight_loads")


@pytest.mark.parametrize("name", MATRICES)
def test_a_dense_product_meets_its_counts(backend, name):
    type, outputs, width = MATRICES[name][:3]
    prefill = counting.count_product(backend("machine"), 512, *MATRICES[name])
    assert 0.6 <= counting.useful_share(prefill, 512 * outputs * width) < 1
    for rows in (1, 16):
        decode = counting.count_product(backend("machine"), rows, *MATRICES[name])
        _assert_bound_by_memory(decode, outputs * row_bytes(type, width))


def test_experts_meet_their_counts(backend):
    sizes = counting.expert_sizes(8192, 6)
    prefill = counting.count_experts(backend("machine"), sizes)
    assert 0.5 <= counting.useful_share(prefill, 3 * sum(sizes) * WIDTH * HIDDEN_WIDTH) < 1
    for sizes in ([1] * 6, [16] * 6):
        _assert_bound_by_memory(counting.count_experts(backend("machine"), sizes), 6 * EXPERT_BYTES)
