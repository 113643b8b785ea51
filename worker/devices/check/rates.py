"""The rates that the hot kernels reach, at the shapes of DeepSeek V4.1 Flash, by the GPU's own clock."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from haloq.native import Candidates, Type
from haloq.native._gpu import GpuBackend
from haloq.worker.devices.check.operands import Operands

_WARM_UP_SECONDS = 0.2
_WIDTH, _HIDDEN = 5120, 2304
_EXPERT_TYPES = (Type.IQ2_XXS, Type.IQ2_XXS, Type.Q2_K)


def measure_rates(backend: GpuBackend) -> Iterator[tuple[str, str]]:
    """What was timed, and its rate. The weights of a decode step are more than the GPU's caches hold."""
    for label, build, unit in (
        ("Q8_0 product, 512 rows", lambda o: _product(o, 512, 2048), 1e12),
        ("experts, 128 rows each", lambda o: _experts(o, 128, 2), 1e12),
        ("sparse attention", _sparse_attention, 1e12),
        ("indexer", _indexer, 1e12),
        ("Q8_0 product, 16 rows", lambda o: _product(o, 16, 16384), 1e9),
        ("experts, 1 row each", lambda o: _experts(o, 1, 6), 1e9),
    ):
        operands = Operands(backend)
        launch, operations, weight_bytes = build(operands)
        rate = (operations if unit == 1e12 else weight_bytes) / _seconds(backend, launch) / unit
        yield label, f"{rate:.1f} {'T ops/s' if unit == 1e12 else 'GB/s'}"


def _seconds(backend: GpuBackend, launch: Callable[[], None]) -> float:
    """The best of the runs that fit the time, in which the clocks come up."""
    best, end = float("inf"), time.monotonic() + _WARM_UP_SECONDS
    while best == float("inf") or time.monotonic() < end:
        backend.start_timer()
        launch()
        best = min(best, backend.stop_timer())
    return best


# Each of these gives a launch, its operations, and the bytes of its weights.
_Timed = tuple[Callable[[], None], int, int]


def _product(o: Operands, rows: int, outputs: int) -> _Timed:
    x, weights = o.packed(Type.F32, o.normal(rows, _WIDTH)), o.weights(Type.Q8_0, outputs, _WIDTH)
    out = o.empty(Type.F32, rows, outputs)
    return lambda: o.backend.matmul(out, x, weights), 2 * rows * outputs * _WIDTH, weights.nbytes


def _experts(o: Operands, rows: int, count: int) -> _Timed:
    shapes = list(zip(_EXPERT_TYPES, (_HIDDEN, _HIDDEN, _WIDTH), (_WIDTH, _WIDTH, _HIDDEN), strict=True))
    matrices = [[o.weights(*shape) for shape in shapes] for _ in range(count)]
    table = o.addresses([[matrix.address for matrix in expert] for expert in matrices])
    x, weights = o.packed(Type.F32, o.normal(rows, _WIDTH)), o.input(rows, count)
    pairs, _, starts = o.grouped(np.tile(np.arange(count), (rows, 1)), count)
    out = o.empty(Type.F32, rows * count, _WIDTH)
    return (
        lambda: o.backend.experts(out, x, weights, pairs, starts, table, 0, _HIDDEN, *_EXPERT_TYPES, 10),
        6 * rows * count * _WIDTH * _HIDDEN,
        count * sum(matrix.nbytes for matrix in matrices[0]),
    )


def _sparse_attention(o: Operands, rows: int = 80) -> _Timed:
    window = o.packed(Type.E4M3_32, o.normal(128, 512))
    table = o.page_table(o.packed(Type.E2M1_16, o.normal(1024, 512)), 1, 256)
    entries = o.pages(table, [0] * rows, 256, 512, Type.E2M1_16)
    selected = o.tensor(np.sort([o.random.permutation(1024)[:512] for _ in range(rows)]))
    queries, out = o.packed(Type.F32, o.normal(rows, 64 * 512)), o.empty(Type.F32, rows, 64 * 512)
    sinks, ranges = o.input(1, 64), o.tensor([(0, 128)] * rows)
    return (
        lambda: o.backend.sparse_attention(out, queries, sinks, window, ranges, entries, selected, None),
        4 * rows * 64 * 512 * 640,
        0,
    )


def _indexer(o: Operands, rows: int = 32, length: int = 16384) -> _Timed:
    table = o.page_table(o.packed(Type.E2M1_32, o.normal(length, 128)), 1, 256)
    keys = o.pages(table, [0] * rows, 256, 128, Type.E2M1_32)
    queries, weights = o.packed(Type.E2M1_32, o.normal(rows * 32, 128)), o.input(rows, 32)
    selected, visible = o.output(rows, 512, int), o.tensor([length] * rows)
    return (
        lambda: o.backend.select(selected, queries, weights, visible, keys, Candidates.NONE, None, 0),
        2 * rows * 32 * 128 * length,
        0,
    )
