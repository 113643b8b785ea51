"""The launches of each operation of DeepSeek V4.1 Flash, counted on the shipped machine code."""

from functools import cache

import numpy as np
from benchmarks.gpu.machines import Work
from fake_gpu import counting
from fake_gpu.counting import WIDTH

from haloq.native import Candidates, Scoring, Type
from haloq.worker.devices.check.operands import Operands

_PAGE_ENTRIES = 256
_SAMPLED_ROWS = 4
_WEIGHED_ROWS = 512  # they share the projection


class Costs:
    """Each method gives the `Work` of some operations on so many rows."""

    def __init__(self, backend):
        self._backend = backend
        for name in ("product", "experts", "_stream_sums", "_sample", "_attention", "_select"):
            setattr(self, name, cache(getattr(self, name)))

    def product(self, rows, *shape, staged=False):
        """If the rows are `staged`, the steps before have done that."""
        return Work.of(counting.count_product(self._backend, rows, *shape)[staged:])

    def stream_sums(self, rows):
        """The launch that ends `stream_weights` is among the steps after it."""
        return Work.of(self._stream_sums(min(rows, _WEIGHED_ROWS)), max(rows / _WEIGHED_ROWS, 1))

    def experts(self, sizes):
        return Work.of(counting.count_experts(self._backend, sizes))

    def steps(self, rows, width, *names):
        """Consecutive operations on each row, which may share a launch."""
        return Work.of(self._sample(width, names), rows / _SAMPLED_ROWS)

    def attention(self, rows, global_entries):
        sampled = min(rows, self._backend.compute_units + 1)  # with fewer, a row's heads are shared out
        return Work.of(self._attention(sampled, global_entries), rows / sampled)

    def select(self, rows, entries, candidates, one_sequence):
        sampled = 16 if one_sequence else 1
        return Work.of(self._select(sampled, entries, candidates), rows / sampled)

    def _stream_sums(self, rows):
        o = Operands(self._backend)
        arguments = o.output(rows, 24), o.empty(Type.F32, rows, 4 * WIDTH), *_learned_streams(o)
        return counting.count(self._backend, self._backend.stream_weights, *arguments)[:1]

    def _sample(self, width, names):
        o, rows = Operands(self._backend), _SAMPLED_ROWS

        def floats(columns, count=rows):
            return o.packed(Type.F32, o.normal(count, columns))

        x, streams, shares, ids = floats(width), floats(4 * WIDTH), floats(24), o.output(rows, 6, int)
        chosen = np.zeros((rows, 6), int)
        arguments = {
            "rms_norm": lambda: (x, x, floats(width, 1), 1e-20),
            "rotate": lambda: (x, floats(64), min(width, 512), min(width, 512) - 64, False),
            "swiglu": lambda: (x, x, floats(width), 10),
            "pack": lambda: (o.empty(Type.E4M3_32, rows, width), x),
            "gather": lambda: (x, o.empty(Type.E4M3_32, rows, width), None),
            "route": lambda: (ids, floats(6), x, floats(width, 1), None, Scoring.SQRT_SOFTPLUS, 1.5, True),
            "group_pairs": lambda: (*o.grouped(chosen, 1), o.tensor(chosen), None),
            "add_experts": lambda: (x, floats(width), o.tensor(range(rows)), 0),
            "add_no_experts": lambda: (x, floats(width), o.tensor(chosen), 1),
            "stream_weights": lambda: (shares, streams, *_learned_streams(o)),
            "read_streams": lambda: (x, streams, shares.columns(0, 4), floats(width, 1), 1e-20),
            "write_streams": lambda: (streams, floats(width), shares),
            "engram_gate": lambda: (streams, floats(5 * WIDTH), *[floats(WIDTH, 4)] * 2, 1e-20),
            "matmul": lambda: (floats(16), x, o.empty(Type.Q8_0, 16, width)),  # for its staging alone
        }
        calls = [(getattr(self._backend, name.replace("_no_", "_")), arguments[name]()) for name in names]
        launches = counting.count(self._backend, lambda: [call(*each) for call, each in calls])
        return [
            each for each in launches if not each.kernel.startswith(("matmul_narrow", "stream_weights_sum"))
        ]

    def _attention(self, rows, global_entries):
        """No two rows share an entry."""
        o, pages, selected = Operands(self._backend), None, None
        if global_entries:
            table = o.page_table(
                o.packed(Type.E2M1_16, o.normal(rows * global_entries, 512)), rows, _PAGE_ENTRIES
            )
            pages = o.pages(table, range(rows), _PAGE_ENTRIES, 512, Type.E2M1_16)
            selected = o.tensor([range(global_entries)] * rows)
        window = (
            o.packed(Type.E4M3_32, o.normal(rows * 128, 512)),
            o.tensor([(128 * i, 128) for i in range(rows)]),
        )
        heads = o.output(rows, 32768), o.input(rows, 32768), o.tensor(o.normal(1, 64))
        arguments = *heads, *window, pages, selected, None, o.input(rows, 64), True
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


def _learned_streams(o):
    return o.empty(Type.F16, 24, 4 * WIDTH), o.input(1, 24), o.input(1, 3), 20, 1e-20, 1e-6
