"""The CPU's operations against their slow forms, and their bits however they are run."""

from functools import cache

import numpy as np
import pytest

from haloq.native import CpuBackend
from support.operands import Operands
from support.operation_cases import CASES

BEST, *OTHERS = CpuBackend.instruction_sets()
backend = cache(CpuBackend)


@pytest.mark.parametrize("exact", [True, False], ids=["exact", "fast"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_an_operation_is_right_and_its_bits_depend_only_on_the_row(case, exact):
    result = case.run(Operands(backend(1, exact, BEST)))
    result.check()
    ways = [(name, 1, False, slice(None)) for name in OTHERS]
    ways += [(BEST, 3, True, slice(None))]
    ways += [(name, 2, False, slice(3, 4)) for name in [BEST, *OTHERS]]
    ways += [(name, 1, True, slice(1, 100, 3 + 2 * index)) for index, name in enumerate([BEST, *OTHERS])]
    for name, threads, strided, pick in ways:
        found = case.run(Operands(backend(threads, exact, name), strided), pick).found
        bits, expected = (np.ascontiguousarray(each).view(np.uint8) for each in (found, result.found[pick]))
        assert np.array_equal(bits, expected), f"{name}, {threads} threads, strided {strided}, rows {pick}"


def test_every_operation_has_a_case():
    called = set()

    class Spy:
        def __getattr__(self, name):
            called.add(name)
            return getattr(backend(1, True, BEST), name)

    for case in {case.function.func: case for case in reversed(CASES)}.values():
        case.run(Operands(Spy()), slice(3, 4))
    others = {"name", "allocate_arena", "fence", "reached", "wait"}
    others |= {"graphs", "start_recording", "stop_recording", "replay"}
    assert {name for name in vars(CpuBackend.__base__) if name[0] != "_"} - others <= called
