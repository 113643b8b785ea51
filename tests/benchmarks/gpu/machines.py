"""The time that counted launches take on a machine with given limits."""

import math
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
from fake_gpu import code_object, counting
from fake_gpu.counting import WMMA_CYCLES, WMMA_MULTIPLIES

from haloq.worker.devices.opening import code_object_path


class Work(dict):
    """How often each launch runs."""

    def __add__(self, other):
        return Work({launch: self.get(launch, 0) + other.get(launch, 0) for launch in self | other})

    def __mul__(self, factor):
        return Work({launch: count * factor for launch, count in self.items()})

    @classmethod
    def of(cls, launches, larger=1):
        """Each of them once, on `larger` times as many rows as were counted."""
        return sum((cls({launch.times(larger): 1}) for launch in launches), cls())


class Machine(NamedTuple):
    simds: int
    cycles_per_second: float
    matrix_cycles: int  # for which a product of 16 by 16 by 16 holds a SIMD
    operations_per_second: float
    bytes_per_second: float
    launch_seconds: float

    def seconds(self, work):
        """Two figures: if arithmetic and memory traffic overlap fully, and if nothing overlaps."""
        total = np.zeros(2)
        for launch, count in work.items():
            products, others, memory, starting = self._parts(launch)
            issuing = others + self.matrix_cycles * launch.wmmas * self._cycle_seconds(launch)
            total += count * (
                starting + np.array([max(products, issuing, memory), products + others + memory])
            )
        return total

    def profile(self, work):
        """For each kernel, the seconds of its products, other instructions, memory traffic and launches."""
        parts = defaultdict(lambda: np.zeros(4))
        for launch, count in work.items():
            parts[launch.kernel] += count * np.array(self._parts(launch))
        return dict(sorted(parts.items(), key=lambda item: -item[1].sum()))

    def _parts(self, launch):
        return (
            self._rounding(launch) * launch.wmmas * 2 * WMMA_MULTIPLIES / self.operations_per_second,
            (launch.cycles - WMMA_CYCLES * launch.wmmas) * self._cycle_seconds(launch),
            (launch.read_bytes + launch.written_bytes) / self.bytes_per_second,
            self.launch_seconds,
        )

    def _cycle_seconds(self, launch):
        return self._rounding(launch) / (self.simds * self.cycles_per_second)

    def _rounding(self, launch):
        """A workgroup's waves spread over the four SIMDs of one processor, and a last round may be short."""
        at_once = self.simds // min(_threads()[launch.kernel] // 32, 4)
        return math.ceil(launch.workgroups / at_once) * at_once / launch.workgroups


# Others have measured products of 30 to 34 T ops/s, of 59.4 on paper, and launches of 7 to 10 microseconds.
STRIX_HALO = Machine(
    counting.SIMDS, counting.CYCLES_PER_SECOND, WMMA_CYCLES, 34e12, counting.BYTES_PER_SECOND, 8e-6
)
# The last three were measured on one.
H200 = Machine(4 * 132, 1.98e9, 8, 790e12, 4.3e12, 0.75e-6)


@cache
def _threads():
    kernels = code_object.metadata(code_object_path())
    return {name: kernel[".max_flat_workgroup_size"] for name, kernel in kernels.items()}
