"""Each kernel, as source and as shipped machine code."""

from collections import Counter

import numpy as np
import pytest
from fake_gpu import bench, code_object, counting

from haloq.native import Candidates, CpuBackend, Type
from haloq.worker.devices.check import row_cases, state_cases
from haloq.worker.devices.check.cases import Case, all_cases
from haloq.worker.devices.check.operands import Operands
from haloq.worker.devices.opening import code_object_path
from support import operands, operation_cases

_EXPERTS = (Type.IQ2_XXS, Type.IQ2_XXS, Type.Q2_K)


@pytest.mark.parametrize(
    "engine", ["shim", "machine", "sm_80", pytest.param("sm_90a", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_a_kernel_matches_the_cpu_and_gives_a_row_the_same_bits_in_any_batch(backend, case, engine):
    gpu = backend(engine, case.exact)
    assert case.error(gpu, seed=1) <= case.tolerance
    whole = case.run(gpu)
    for keep in (slice(3, 4), slice(1, None, 2)):
        assert case.run(gpu, keep).tobytes() == whole[keep].tobytes()


def test_the_cases_run_every_kernel_and_each_launch_fits_the_instruction_cache(backend):
    code_bytes = Counter()
    for case in all_cases():
        gpu = backend("machine", case.exact)
        for launch in counting.count(gpu, case.run, gpu):
            code_bytes |= {launch.kernel: launch.code_bytes}
    assert code_bytes.keys() == code_object.metadata(code_object_path()).keys()
    assert 0 < min(code_bytes.values()) <= max(code_bytes.values()) <= counting.INSTRUCTION_CACHE_BYTES


@pytest.mark.parametrize("case", operation_cases.CASES, ids=lambda case: case.name)
def test_an_operation_matches_numpy(backend, case):
    case.run(operands.Operands(backend("shim", True), True)).check()
    if "need_no_rounding" not in case.name:  # unlike the CPU's, these products round the weights too
        case.run(operands.Operands(backend("machine", False), True)).check()


@pytest.mark.parametrize(
    "case",
    [
        Case(row_cases.matmul, (Type.Q8_0, 149, 40, 352)),
        Case(row_cases.experts, (_EXPERTS, 133, 3, 256, 256)),
        Case(row_cases.experts, ((Type.Q8_0,) * 3, 90, 150, 32, 32)),
        Case(state_cases.select, (Type.E2M1_32, 19, 5, 128, 40, 21)),
    ],
    ids=lambda case: case.name,
)
def test_a_small_workspace_changes_no_bit(backend, case):
    assert case.error(backend("shim")) <= case.tolerance
    assert case.run(backend("shim", workspace_bytes=40_000)).tobytes() == case.run(backend("shim")).tobytes()


@pytest.mark.parametrize("engine", ["machine", "sm_80"])
def test_fused_rows_take_fewer_launches_and_change_no_bit(engine):
    def run(fuses_rows):
        gpu = bench.backend(engine)
        gpu.fuses_rows = fuses_rows
        return Case(row_cases.chained_rows, (5, 1120)).run(gpu).tobytes(), gpu.counts["launches"]

    (together, few), (apart, many) = run(True), run(False)
    assert together == apart and (few, many) == (6, 13)


def _reads_the_next_row(backend, x, other):
    backend.add(other.slice(0, 5), x.slice(1, 6), 1)


def _overwrites_the_next_row(backend, x, other):
    backend.scale(x.slice(1, 6), 3)


def _reads_one_row_for_all(backend, x, other):
    backend.add(other.slice(0, 5), x.slice(4, 5), 1)


def _reads_any_row(backend, x, other):
    backend.add_experts(other.slice(0, 5), x.slice(0, 5), x.slice(6, 7).view(Type.I32, 5, 1), 0)


def _reads_shorter_rows(backend, x, other):
    backend.add(other.reshape(16).slice(0, 5), x.reshape(16).slice(0, 5), 1)


@pytest.mark.parametrize(
    "second",
    [
        _reads_the_next_row,
        _overwrites_the_next_row,
        _reads_one_row_for_all,
        _reads_any_row,
        _reads_shorter_rows,
    ],
)
def test_a_step_that_meets_another_row_gets_its_own_launch(backend, second):
    o = Operands(gpu := backend("shim"))
    x, other = (o.packed(Type.F32, np.zeros((7, 32), np.float32)) for _ in range(2))
    before = gpu.counts["launches"]
    gpu.scale(x.slice(0, 5), 2)
    second(gpu, x, other)
    assert gpu.counts["launches"] == before + 2


def test_a_step_that_is_held_back_runs_before_its_memory_is_released(backend):
    o = Operands(gpu := backend("shim"))
    total, ones = o.tensor(np.ones((2, 9))), gpu.allocate(72).view(Type.F32, 2, 9)
    gpu.upload(ones, np.ones((2, 9), np.float32))
    gpu.add(total, ones, 2)
    del ones
    assert (o.read(total)[:, :9] == 3).all()


def test_a_row_beyond_the_workspace_is_refused(backend):
    with pytest.raises(ValueError, match="too large for the GPU's workspace"):
        Case(row_cases.matmul, (Type.F16, 1, 1, 32768)).run(backend("shim", workspace_bytes=40_000))


def test_selection_takes_256k_entries_in_a_workspace_of_two_rows(backend):
    def select(on, rows=3, entries=2**18):
        o = Operands(on)
        keys = o.packed(Type.E2M1_32, o.random.integers(-3, 4, (4096, 64)).astype(np.float32))
        table = o.empty(Type.I64, 1, entries // 256)
        on.upload(table, keys.address - 64 + o.random.integers(16, size=table.width) * keys.nbytes // 16)
        queries = o.packed(Type.E2M1_32, o.random.integers(-3, 4, (rows * 2, 64)).astype(np.float32))
        selected, blocks = o.output(rows, 512, int), o.output(rows, 2048, int)
        operands = o.tensor([[1.0, 2.0]] * rows), o.tensor([entries, 70_001, entries - 3])
        pages = o.pages(table, [0] * rows, 256, 64, Type.E2M1_32)
        on.select(selected, queries, *operands, pages, Candidates.CHOOSE, blocks, 8)
        return np.hstack([o.read(selected), o.read(blocks)])

    assert np.array_equal(select(backend("shim", workspace_bytes=2**21 + 2**16)), select(CpuBackend(1)))


def test_copies_larger_than_the_staging_ring_arrive_whole():
    gpu, values = bench.backend("shim"), np.arange(11_000_001, dtype=np.int32)
    first, second = (gpu.allocate(values.nbytes).view(Type.I32, len(values), 1) for _ in range(2))
    gpu.upload(first, values)
    gpu.copy([(second, first)])
    del first  # its memory must outlast the queued copy
    assert np.array_equal(gpu.download(second).ravel(), values)
