"""Cases for the operations that need no sequence state. Each returns one row for each row of its batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from haloq.native import Scoring, Type
from haloq.worker.devices.check.operands import Operands

Rows = NDArray[Any]


def copy_and_zero(o: Operands, rows: int, width: int) -> Rows:
    source = o.packed(Type.F32, o.normal(rows, width)[o.keep])
    size = 4 * width
    target, source = o.empty(Type.U8, source.rows, size), source.view(Type.U8, source.rows, size)
    o.backend.zero(target)
    spans = [(target.slice(i, i + 1), source.slice(i, i + 1)) for i in range(source.rows)]
    o.backend.copy([(to.columns(1, size - 2), row.columns(3, size)) for to, row in spans])
    o.backend.zero(target.columns(5, 26))
    return o.read(target)


def gather(o: Operands, type: Type, rows: int, width: int) -> Rows:
    table = o.packed(type, o.normal(9, width)) if type.name[0] == "E" else o.weights(type, 9, width)
    out = o.output(rows, width)
    o.backend.gather(out, table, o.rows(o.random.integers(9, size=rows)))
    return o.read(out)


def pack(o: Operands, type: Type, rows: int, width: int) -> Rows:
    x = o.normal(rows, width) * np.exp2(o.random.integers(-20, 20, (rows, 1)), dtype=np.float32)
    x[0], x[1] = 0, o.random.integers(-24, 25, width) / 4  # zeros and ties
    packed = o.packed(type, x[o.keep])
    return o.read(packed.view(Type.U8, packed.rows, packed.nbytes // packed.rows))


def scale_and_add(o: Operands, rows: int, width: int) -> Rows:
    x = o.input(rows, width)
    o.backend.scale(x, 1.7)
    o.backend.add(x, o.input(rows, width), -0.3)
    o.backend.add(x, o.tensor(o.normal(1, width)), 2)
    return o.read(x)


def rms_norm(o: Operands, rows: int, width: int) -> Rows:
    x, out = o.input(rows, width, 1e6), o.output(rows, width)
    o.backend.rms_norm(out, x, o.tensor(o.normal(1, width)), 1e-20)
    o.backend.fence()  # or both would run in the kernel for fused rows
    o.backend.rms_norm(x, x, None, 1e11)
    return np.hstack([o.read(out), o.read(x)])


def layer_norm(o: Operands, rows: int, width: int) -> Rows:
    x = o.rows(o.normal(rows, width) + 3)
    o.backend.layer_norm(x, x, o.tensor(o.normal(1, width)), o.tensor(o.normal(1, width)), 0.1)
    return o.read(x)


def gelu(o: Operands, rows: int, width: int) -> Rows:
    x, y = o.input(rows, width, 2), o.input(rows, width, 2)
    o.backend.gelu(x, False)
    o.backend.gelu(y, True)
    return np.hstack([o.read(x), o.read(y)])


def rotate(o: Operands, rows: int, heads: int) -> Rows:
    x = o.input(rows, heads * 80)
    o.backend.rotate(x, o.input(rows, 62), 80, 18, False)
    o.backend.rotate(x, o.input(rows, 6), 80, 2, True)
    return o.read(x)


def swiglu(o: Operands, rows: int, width: int) -> Rows:
    gate, out = o.input(rows, width, 40), o.output(rows, width)
    o.backend.swiglu(out, gate, o.input(rows, width, 0.02), float("inf"))
    o.backend.swiglu(gate, gate, o.input(rows, width, 3), 2)
    return np.hstack([o.read(out), o.read(gate)])


def matmul(o: Operands, type: Type, rows: int, outputs: int, width: int, parts: int = 1) -> Rows:
    """Rows lie far above and below the range of F16."""
    x = o.normal(rows, parts * width) * np.exp2(o.random.integers(-40, 40, (rows, 1)), dtype=np.float32)
    x[rows // 2] = 0
    out = o.output(rows, outputs)
    o.backend.matmul(out, o.rows(x), o.weights(type, outputs, width))
    return o.read(out)


def matmuls(o: Operands, types: tuple[Type, ...], rows: int, width: int) -> Rows:
    weights = [o.weights(type, 19 + 70 * i, width) for i, type in enumerate(types)]
    outs = [o.output(rows, weight.rows) for weight in weights]
    o.backend.matmuls(outs, o.input(rows, width), weights)
    return np.hstack([o.read(out) for out in outs])


def route(o: Operands, scoring: Scoring, rows: int, experts: int, used: int) -> Rows:
    logits = np.round(o.normal(rows, experts, 6))  # with ties, where the first row of biases applies
    biases = o.tensor(o.normal(2, experts) * [[0], [0.3]])
    ids, weights, given = o.output(rows, used, int), o.output(rows, used), o.output(rows, used)
    o.backend.route(ids, weights, o.rows(logits), biases, o.rows(np.arange(rows) % 2), scoring, 1.5, True)
    o.backend.route(ids, given, o.input(rows, experts, 9), None, None, scoring, 1, False)
    return np.hstack([o.read(ids) / experts, o.read(weights), o.read(given)])


def experts(
    o: Operands, types: tuple[Type, Type, Type], rows: int, count: int, width: int, hidden: int
) -> Rows:
    """Every row takes expert 0, so one group is large and the others are small. They come in two turns."""
    chosen = np.stack([np.zeros(rows, int), o.random.integers(1, count, rows)], 1)[o.keep]
    shapes = ((hidden, width), (hidden, width), (width, hidden))
    addresses = [
        [o.weights(type, *shape).address for type, shape in zip(types, shapes, strict=True)]
        for _ in range(count)
    ]
    pairs, places, starts = o.grouped(chosen, count)
    x, weights, out = o.input(rows, width), o.input(rows, 2), o.tensor(np.zeros((chosen.size, width)))
    cut, odd = chosen.size * 3 // 4, np.arange(count)[:, None] % 2
    for first, stop, present in ((0, cut, 1), (cut, chosen.size, odd), (cut, chosen.size, 1 - odd)):
        matrices = o.addresses(np.array(addresses) * present)
        o.backend.experts(
            out.slice(first, stop), x, weights, pairs, starts, matrices, first, hidden, *types, 2
        )
    return np.asarray(o.read(out)[o.read(places)[:, :2]]).reshape(x.rows, -1)


def group_pairs(o: Operands, rows: int, count: int, used: int) -> Rows:
    """Places depend on the batch, so each row gets the numbers of wrong pairs, places, starts and tallies."""
    ids = np.sort([o.random.permutation(count)[:used] for _ in range(rows)])[o.keep]
    tally = o.tensor(np.ones((2, count), int))
    pairs, places, starts = (o.read(each)[:, : each.width].ravel() for each in o.grouped(ids, count, tally))
    order, sizes = ids.argsort(axis=None, kind="stable"), np.bincount(ids.ravel(), minlength=count)
    wrong = [
        (pairs != order).sum(),
        (places != order.argsort()).sum(),
        (starts != np.append(0, sizes.cumsum())).sum(),
        (o.read(tally)[:, :count] != [sizes + 1, (sizes > 0) + 1]).sum(),
    ]
    return np.tile(wrong, (len(ids), 1))


def add_experts(o: Operands, rows: int, width: int) -> Rows:
    total, parts = o.input(rows, width), o.tensor(o.normal(11, width))
    o.backend.add_experts(total, parts, o.rows(o.random.integers(19, size=(rows, 6))), 4)
    return o.read(total)


def pool(o: Operands, rows: int, width: int, ratio: int, overlap: bool) -> Rows:
    values, gates = (o.tensor(o.normal(rows * ratio, width * (1 + overlap), 3)) for _ in range(2))
    groups = [(row * ratio, (row - 1) * ratio if row % 3 else -1) for row in range(rows)]
    groups[2] = -1, -1
    out = o.output(rows, width)
    o.backend.pool(out, values, gates, o.rows(groups), ratio)
    return o.read(out)


def stream_weights(o: Operands, type: Type, rows: int, count: int, width: int, aligned: bool = False) -> Rows:
    out, scale = o.output(rows, count), o.tensor([[0.7, 1.3, 0.9][: 1 if count == 4 else 3]])
    x, projection = o.input(rows, 4 * width, 1e6), o.weights(type, count, 4 * width)
    if aligned:
        x = o.packed(Type.F32, o.read(x)[:, : x.width])
    o.backend.stream_weights(out, x, projection, o.tensor(o.normal(1, count)), scale, 20, 1e11, 1e-6)
    return o.read(out)


def streams(o: Operands, rows: int, width: int) -> Rows:
    x, out = o.input(rows, 4 * width), o.output(rows, width)
    o.backend.read_streams(out, x, o.input(rows, 4), o.tensor(o.normal(1, width)), 0.1)
    o.backend.write_streams(x, out, o.input(rows, 24))
    return np.hstack([o.read(out), o.read(x)])


def chained_rows(o: Operands, rows: int, width: int) -> Rows:
    """A GPU runs these in a few launches. Each step reads what other threads wrote in the one before."""
    streams, x, y, up = (o.input(rows, each * width) for each in (4, 1, 1, 1))
    shares, angles, out = o.input(rows, 24), o.input(rows, 22), o.output(rows, 40)
    places = o.rows(o.random.integers(9, size=(rows, 3)))
    parts, norm, base, scale = (
        o.tensor(o.normal(*shape)) for shape in ((9, width), (1, width), (1, 24), (1, 3))
    )
    projection, weight = o.weights(Type.F16, 24, 4 * width), o.weights(Type.Q8_0, 40, width)
    backend = o.backend
    backend.add_experts(y, parts, places, 0)
    backend.write_streams(streams, y, shares)
    backend.stream_weights(shares, streams, projection, base, scale, 20, 1e-6, 1e-6)
    backend.read_streams(x, streams, shares.columns(0, 4), norm, 1e-6)
    backend.rotate(x, angles, 56, 34, False)
    backend.add(x.columns(1, width), y.columns(0, width - 1), 0.5)
    backend.sigmoid_gate(up, x)
    backend.scale(x.columns(3, width), 1.5)
    backend.swiglu(x, x, up, 3)
    backend.rms_norm(x, x, norm, 1e-6)
    backend.matmul(out, x, weight)
    return np.hstack([o.read(x)[:, :width], o.read(out)[:, :40]])


def engram_gate(o: Operands, rows: int, width: int) -> Rows:
    x, norms = o.input(rows, 4 * width), [o.tensor(o.normal(4, width)) for _ in range(2)]
    o.backend.engram_gate(x, o.input(rows, 5 * width), norms[0], norms[1], 1e-20)
    return o.read(x)
