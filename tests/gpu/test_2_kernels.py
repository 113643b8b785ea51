"""Each kernel on the GPU."""

from unittest import mock

import pytest

from haloq.native import Type
from haloq.worker.devices import opening
from haloq.worker.devices.check import row_cases, state_cases
from haloq.worker.devices.check.cases import Case, all_cases
from support import operands, operation_cases

pytestmark = pytest.mark.gpu

# Alone these rows take other kernels than together, on a GPU of any size.
_LARGE = [
    *(
        Case(row_cases.matmul, (Type[name], 700, 9000, 1280))
        for name in ("Q8_0", "F16", "Q4_K", "Q6_K", "IQ4_XS")
    ),
    Case(row_cases.experts, ((Type.IQ2_XXS, Type.IQ2_XXS, Type.Q2_K), 3000, 9, 1024, 768)),
    Case(state_cases.attention, (Type.F16, 3000, 16, 4, 128, 19)),
    Case(state_cases.attention, (Type.F16, 3000, 16, 8, 64, 19)),
    Case(state_cases.attention, (Type.F16, 3000, 16, 2, 256, 9)),
    Case(state_cases.sparse_attention, (Type.E4M3_32, Type.E2M1_16, 200, 64, 512, 60)),
    Case(state_cases.select, (Type.E2M1_32, 100, 32, 128, 200, 512)),
]


@pytest.fixture(scope="module", params=["its own code", "the oldest code"])
def backend(request, choice):
    path = opening.code_object_path(choice.gpu)
    if request.param == "the oldest code":
        if path.stem != "sm_90a":
            pytest.skip("this GPU runs one set of kernels")
        path = path.with_stem("sm_80")
    with mock.patch.object(opening, "code_object_path", return_value=path):
        return {exact: opening.connect(choice, exact) for exact in (False, True)}


@pytest.mark.parametrize("case", [*all_cases(), *_LARGE], ids=lambda case: case.name)
def test_a_kernel_matches_the_cpu_and_gives_a_row_the_same_bits_in_any_batch(backend, case):
    gpu = backend[case.exact]
    assert case.error(gpu, seed=1) <= case.tolerance
    whole = case.run(gpu)
    for keep in (slice(3, 4), slice(1, None, 2), slice(1, 40, 2)):
        assert case.run(gpu, keep).tobytes() == whole[keep].tobytes()


@pytest.mark.parametrize("case", operation_cases.CASES, ids=lambda case: case.name)
def test_an_operation_matches_numpy(backend, case):
    case.run(operands.Operands(backend[True], True)).check()
    if "need_no_rounding" not in case.name:  # unlike the CPU's, these products round the weights too
        case.run(operands.Operands(backend[False], True)).check()
