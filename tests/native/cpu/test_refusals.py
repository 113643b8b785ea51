"""Operands that do not fit are refused before a kernel touches them."""

import numpy as np
import pytest

from haloq.native import CpuBackend, Pages, Tensor, Type
from support.operands import Operands
from support.operation_cases import CASES

# Operands whose number of rows or width no other operand implies, by their place among the arguments.
_ANY_ROWS = {
    "zero": {0},
    "gelu": {0},
    "scale": {0},
    "add": {0},
    "gather": {1},
    "route": {3},
    "sample": {3, 4},
    "add_experts": {1},
    "experts": {0},
    "convolve": {2},
    "sparse_attention": {3},
}
_ANY_WIDTH = {
    "zero": {0},
    "gelu": {0},
    "scale": {0},
    "route": {2},
    "select": {0, 6},
    "sparse_attention": {6},
    "add_experts": {2},
    "rotate": {0, 1},
}


class Meddler:
    """First tries an operation with each operand in turn a row short, a column short or of a wrong type."""

    def __init__(self):
        self._backend, self.refusals = CpuBackend(1), 0

    def __getattr__(self, name):
        method = getattr(self._backend, name)
        if name in ("exact", "allocate", "upload", "download", "copy"):
            return method

        def meddle(*arguments):
            for place, tensor in enumerate(arguments):
                for wrong in self._wrong_forms(name, place, tensor) if isinstance(tensor, Tensor) else ():
                    with pytest.raises(ValueError, match="break the rule"):
                        method(*arguments[:place], wrong, *arguments[place + 1 :])
                    self.refusals += 1
            method(*arguments)

        return meddle

    def _wrong_forms(self, name, place, tensor):
        if place not in _ANY_ROWS.get(name, ()):
            yield tensor.slice(0, tensor.rows - 1)
        if place not in _ANY_WIDTH.get(name, ()) and tensor.type <= Type.BF16:
            yield tensor.columns(0, tensor.width - 1)
        if name != "zero":
            yield self._backend.allocate(tensor.rows * tensor.width).view(Type.U8, tensor.rows, tensor.width)
        if place == 0:
            yield None


@pytest.mark.parametrize(
    "case",
    {case.function.func: case for case in CASES if "copy" not in case.name}.values(),
    ids=lambda case: case.name,
)
def test_a_wrong_operand_is_refused(case):
    meddler = Meddler()
    case.run(Operands(meddler), slice(3, 6))
    assert meddler.refusals


@pytest.mark.parametrize(
    "misuse",
    [
        lambda _, x: x.slice(3, 5),
        lambda _, x: x.slice(-1, 2),
        lambda _, x: x.columns(60, 65),
        lambda _, x: x.reshape(7),
        lambda _, x: x.columns(0, 32).reshape(16),
        lambda _, x: x.view(Type.F32, 4, 64, 4),
        lambda _, x: x.view(Type.F32, 1, 1, -4),
        lambda _, x: x.view(Type.Q8_0, 1, 33),
        lambda _, x: x.view(Type.Q8_0, 1, 64).columns(0, 32),
        lambda backend, x: backend.upload(x, np.zeros(255, np.float32)),
        lambda backend, x: backend.download(x.columns(0, 32)),
        lambda backend, x: backend.copy([(x.slice(0, 1), x.slice(1, 3))]),
        lambda backend, x: backend.rotate(x, x.columns(0, 8), 16, 10, False),
        lambda backend, x: backend.attention(x, x, x, Pages(x, x, x, 0, 64, 32, Type.F16), 16, 1.0),
        lambda backend, x: backend.attention(x, x, x, None, 16, 1.0),
        lambda *_: CpuBackend(0),
        lambda *_: CpuBackend(1, False, "mmx"),
    ],
)
def test_a_misuse_of_memory_or_settings_is_refused(misuse):
    backend = CpuBackend(1)
    with pytest.raises(ValueError):
        misuse(backend, backend.allocate(1024).view(Type.F32, 4, 64))
