"""What a case is: one operation on seeded inputs, beside its slow and obvious form."""

import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from haloq.worker.files.random_blocks import random_values
from haloq.worker.files.values import decode

EQUAL, F32_NOISE = 0.0, 2e-5
CASES = []


@dataclass(frozen=True)
class Result:
    found: np.ndarray
    expected: Callable[[], np.ndarray]
    tolerance: float = F32_NOISE  # of the largest error, as a share of the expected root mean square

    def check(self):
        expected = np.asarray(self.expected(), float).reshape(self.found.shape)
        np.testing.assert_allclose(
            self.found, expected, rtol=0, atol=self.tolerance * np.sqrt((expected**2).mean())
        )


class Random:
    """Floats come as doubles that F32 holds exactly."""

    def __init__(self, seed):
        self._generator = np.random.default_rng(seed)
        self.integers, self.permutation = self._generator.integers, self._generator.permutation

    def normal(self, *shape, deviation=1.0):
        return (self._generator.standard_normal(shape, np.float32) * np.float32(deviation)).astype(float)

    def weights(self, on, type, rows, width):
        """A tensor, and a function for its values."""
        data = b"".join(map(bytes, random_values(self._generator, type.name, rows * width, width**-0.5)))
        tensor = on.raw(np.frombuffer(data, np.uint8).reshape(rows, -1), type, width)
        return tensor, lambda: decode(data, type.name).reshape(rows, width).astype(float)


@dataclass(frozen=True)
class Case:
    name: str
    rows: int
    function: Callable

    def run(self, on, pick=slice(None)):
        """`on` is an `Operands`. Only the rows that `pick` selects go through the operation."""
        return self.function(on, Random(zlib.crc32(self.name.encode())), self.rows, pick)


def cases(rows, **choices):
    """Registers the function for every combination of the choices."""

    def register(function):
        for values in itertools.product(*choices.values()):
            given = dict(zip(choices, values, strict=True))
            labels = [
                getattr(part, "name", part)
                for each in values
                for part in (each if isinstance(each, tuple) else [each])
            ]
            CASES.append(
                Case("-".join(map(str, [function.__name__, rows, *labels])), rows, partial(function, **given))
            )
        return function

    return register
