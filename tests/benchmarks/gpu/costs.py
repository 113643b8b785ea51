"""The launches of each operation of DeepSeek V4.1 Flash, and the time that their counts imply."""

import math
from functools import cache

import numpy as np
from fake_gpu import code_object, counting
from fake_gpu.counting import BYTES_PER_SECOND, CYCLES_PER_SECOND, SIMDS, WIDTH, WMMA_CYCLES, WMMA_MULTIPLIES

from haloq.native import Candidates, Scoring, Type
from haloq.worker.devices.check.operands import Operands
from haloq.worker.devices.opening import code_object_path

OPERATIONS_PER_SECOND = 36e12  # the best matrix product that others have measured, of 59.4 on paper
LAUNCH_SECONDS = 5e-6  # assumed
_PAGE_ENTRIES = 256
_SAMPLED_ROWS = 4


def seconds(launch):
    """Two figures: if arithmetic and memory traffic overlap fully, and if nothing overlaps."""
    # A workgroup's waves spread over the four SIMDs of one processor, and the last round may be short.
    at_once = SIMDS // min(_threads()[launch.kernel] // 32, 4)
    rounding = math.ceil(launch.workgroups / at_once) * at_once / launch.workgroups
    cycle = rounding / (SIMDS * CYCLES_PER_SECOND)
    products = rounding * launch.wmmas * 2 * WMMA_MULTIPLIES / OPERATIONS_PER_SECOND
    memory = (launch.read_bytes + launch.written_bytes) / BYTES_PER_SECOND
    rest = (launch.cycles - WMMA_CYCLES * launch.wmmas) * cycle
    return LAUNCH_SECONDS + np.array([max(products, launch.cycles * cycle, memory), products + rest + memory])


@cache
def _threads():
    kernels = code_object.metadata(code_object_path())
    return {name: kernel[".max_flat_workgroup_size"] for name, kernel in kernels.items()}


class Costs:
    """Each method gives the two times of one operation on so many rows."""

    def __init__(self, backend):
        self._backend = backend
        for name in ("product", "experts", "stream_weights", "_sample", "_attention", "_select"):
            setattr(self, name, cache(getattr(self, name)))

    def product(self, rows, *shape):
        return _time(counting.count_product(self._backend, rows, *shape))

    def stream_weights(self, rows):
        """Counted on all the rows, since they share the projection."""
        o = Operands(self._backend)
        learned = o.empty(Type.F16, 24, 4 * WIDTH), o.input(1, 24), o.input(1, 3)
        arguments = o.output(rows, 24), o.empty(Type.F32, rows, 4 * WIDTH), *learned, 20, 1e-20, 1e-6
        return _time(counting.count(self._backend, self._backend.stream_weights, *arguments))

    def experts(self, sizes):
        return _time(counting.count_experts(self._backend, sizes))

    def row_wise(self, rows, name, width):
        return _time(self._sample(name, width), rows / _SAMPLED_ROWS)

    def attention(self, rows, global_entries):
        return _time(self._attention(global_entries), rows)

    def select(self, rows, entries, candidates, one_sequence):
        sampled = 16 if one_sequence else 1
        return _time(self._select(sampled, entries, candidates), rows / sampled)

    def _sample(self, name, width):
        o, rows = Operands(self._backend), _SAMPLED_ROWS

        def floats(columns, count=rows):
            return o.packed(Type.F32, o.normal(count, columns))

        x, ids = floats(width), o.output(rows, 6, int)
        arguments = {
            "rms_norm": lambda: (x, x, floats(width, 1), 1e-20),
            "rotate": lambda: (x, floats(64), min(width, 512), min(width, 512) - 64, False),
            "swiglu": lambda: (x, x, floats(width), 10),
            "pack": lambda: (o.empty(Type.E4M3_32, rows, width), x),
            "gather": lambda: (x, o.empty(Type.E4M3_32, rows, width), None),
            "route": lambda: (ids, floats(6), x, floats(width, 1), None, Scoring.SQRT_SOFTPLUS, 1.5, True),
            "add_experts": lambda: (x, floats(width), o.tensor(range(rows)), 0),
            "read_streams": lambda: (x, floats(4 * width), floats(4), floats(width, 1), 1e-20),
            "write_streams": lambda: (floats(4 * width), x, floats(24)),
            "engram_gate": lambda: (floats(4 * WIDTH), floats(5 * WIDTH), *[floats(WIDTH, 4)] * 2, 1e-20),
        }[name]()
        return counting.count(self._backend, getattr(self._backend, name), *arguments)

    def _attention(self, global_entries):
        o, pages, selected = Operands(self._backend), None, None
        if global_entries:
            table = o.page_table(o.packed(Type.E2M1_16, o.normal(global_entries, 512)), 1, _PAGE_ENTRIES)
            pages = o.pages(table, [0], _PAGE_ENTRIES, 512, Type.E2M1_16)
            selected = o.tensor([range(global_entries)])
        window, ranges = o.packed(Type.E4M3_32, o.normal(128, 512)), o.tensor([(0, 128)])
        arguments = (
            o.output(1, 32768),
            o.input(1, 32768),
            o.input(1, 64),
            window,
            ranges,
            pages,
            selected,
            None,
        )
        return counting.count(self._backend, self._backend.sparse_attention, *arguments)

    def _select(self, rows, entries, candidates):
        o = Operands(self._backend)
        table = o.page_table(o.empty(Type.E2M1_32, entries, 128), 1, _PAGE_ENTRIES)
        keys = o.pages(table, [0] * rows, _PAGE_ENTRIES, 128, Type.E2M1_32)
        blocks = None
        if candidates != Candidates.NONE:
            blocks = o.tensor(np.sort([o.random.permutation(entries // 8)[:2048] for _ in range(rows)]))
        queries, visible = o.empty(Type.E2M1_32, rows * 32, 128), o.tensor([entries] * rows)
        arguments = o.output(rows, 512, int), queries, o.input(rows, 32), visible, keys, candidates, blocks, 8
        return counting.count(self._backend, self._backend.select, *arguments)


def _time(launches, factor=1):
    return sum(seconds(launch.times(factor)) for launch in launches)
