"""Operations that treat each row by itself."""

import math

import numpy as np

from haloq.native import Scoring, Type
from support.operation_cases.case import EQUAL, Result, cases
from support.operation_cases.products import FLOATS, QUANTISED
from support.reference import maths

WIDTHS = (1, 15, 77, 1031)


@cases(41, width=WIDTHS)
def zero(on, random, rows, pick, width):
    x = on.put(random.normal(rows, width)[pick])
    on.backend.zero(x)
    return Result(on.get(x), lambda: np.zeros((x.rows, width)), EQUAL)


@cases(41, width=(1, 4099))
def copy(on, random, rows, pick, width):
    data = random.integers(256, size=(rows, width), dtype=np.uint8)[pick]
    source, out = on.raw(data[::-1], Type.U8, width), on.out(len(data), width, Type.U8)
    on.backend.copy(
        [(out.slice(i, i + 1), source.slice(out.rows - i - 1, out.rows - i)) for i in range(out.rows)]
    )
    return Result(on.get(out), lambda: data, EQUAL)


@cases(41, type=FLOATS, width=(1, 77))
@cases(41, type=QUANTISED, width=(768,))
@cases(41, type=(Type.Q8_0, Type.Q4_0, Type.IQ4_NL, Type.MXFP4), width=(96,))
def gather(on, random, rows, pick, type, width):
    table, values = random.weights(on, type, 19, width)
    ids = np.r_[18, random.integers(19, size=rows - 1)][pick]
    on.backend.gather(out := on.out(len(ids), width), table, on.put(ids))
    return Result(on.get(out), lambda: values()[ids], 1e-6)


@cases(41, type=(Type.F32, Type.BF16), width=(1, 77))
@cases(41, type=(Type.E4M3_32, Type.E2M1_16), width=(32, 96, 512))
@cases(41, type=(Type.E2M1_32, Type.E4M3_TAIL), width=(64, 192, 512))
def pack(on, random, rows, pick, type, width):
    x = random.normal(rows, width) * 2.0 ** random.integers(-24, 16, size=(rows, 1))
    # Ties, peaks that are a power of two times the grid's end, and zeros.
    x[:10], x[10:20], x[20] = (
        random.integers(-24, 25, (10, width)) / 4,
        random.integers(-448, 449, (10, width)),
        0,
    )
    on.backend.gather(out := on.out(*x[pick].shape), on.packed(x[pick], type), None)
    return Result(on.get(out), lambda: maths.rounded(x[pick], type), EQUAL)


@cases(41, width=WIDTHS, one_row=(False, True))
def scale_and_add(on, random, rows, pick, width, one_row):
    x, y = random.normal(rows, width)[pick], random.normal(rows, width)[slice(1) if one_row else pick]
    on.backend.scale(out := on.put(x), 0.3)
    on.backend.add(out, on.put(y), -1.7)
    return Result(on.get(out), lambda: 0.3 * x - 1.7 * y)


@cases(41, width=WIDTHS, in_place=(False, True))
def rms_norm(on, random, rows, pick, width, in_place):
    x, weight = random.normal(rows, width), random.normal(1, width)
    x[1], x[2] = 0, x[2] * 2.0**-33  # here the epsilon counts
    source = on.put(x[pick])
    out = source if in_place else on.out(source.rows, width)
    on.backend.rms_norm(out, source, None if in_place else on.put(weight), 1e-20)
    return Result(on.get(out), lambda: maths.norm(x[pick], 1e-20) * (1 if in_place else weight))


@cases(41, width=WIDTHS, in_place=(False, True))
def layer_norm(on, random, rows, pick, width, in_place):
    x, (weight, bias) = random.normal(rows, width), random.normal(2, 1, width)
    x[1], x[2], x[3] = 0, x[2] / 1024, x[3].round(1) * 10 + 20  # no variance, little, and a large mean
    source = on.put(x[pick])
    out = source if in_place else on.out(source.rows, width)
    on.backend.layer_norm(out, source, on.put(weight), on.put(bias), 1e-6)
    return Result(on.get(out), lambda: weight * maths.norm(x - x.mean(1, keepdims=True), 1e-6)[pick] + bias)


@cases(41, width=WIDTHS, approximate=(False, True))
def gelu(on, random, rows, pick, width, approximate):
    x = random.normal(rows, width, deviation=3)
    x[1], x[2] = -30, 12
    on.backend.gelu(out := on.put(x[pick]), approximate)
    curve = (
        np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
        if approximate
        else np.vectorize(math.erf)(x / 2**0.5)
    )
    return Result(on.get(out), lambda: (x * (1 + curve) / 2)[pick])


@cases(41, shape=[(1, 2, 0, 1), (3, 64, 0, 32), (5, 128, 94, 17), (2, 80, 6, 9)], inverse=(False, True))
def rotate(on, random, rows, pick, shape, inverse):
    heads, width, first, pairs = shape
    x, angles = random.normal(rows, heads, width)[pick], random.normal(rows, pairs, deviation=9)[pick]
    on.backend.rotate(
        out := on.put(x), on.put(np.stack([np.cos(angles), np.sin(angles)], -1)), width, first, inverse
    )
    return Result(on.get(out), lambda: maths.rotate(x, -angles if inverse else angles, first))


@cases(41, width=WIDTHS, limit=(2.0, np.inf))
def swiglu(on, random, rows, pick, width, limit):
    gate, up = random.normal(2, rows, width, deviation=4)
    gate[1], gate[2] = -200, 100  # past the range of an F32 exponential
    out = on.put(gate[pick])
    on.backend.swiglu(out, out, on.put(up[pick]), limit)
    return Result(on.get(out), lambda: maths.swiglu(gate[pick], up[pick], limit))


@cases(
    41,
    shape=[(1, 1), (13, 3), (32, 32), (384, 6)],
    scoring=Scoring,
    ids=("chosen", "tied", "biased", "given"),
)
def route(on, random, rows, pick, shape, scoring, ids):
    experts, used = shape
    logits = random.integers(-2, 3, (rows, experts)) * 12.0 if ids == "tied" else random.normal(rows, experts)
    biases, bias_rows = random.normal(3, experts), random.integers(3, size=rows)[pick]
    given = np.sort([random.permutation(experts)[:used] for _ in range(rows)])[pick]
    logits = logits[pick]
    chosen = on.put(given) if ids == "given" else on.out(len(logits), used, Type.I32)
    bias = (on.put(biases), on.put(bias_rows)) if ids == "biased" else (None, None)
    on.backend.route(
        chosen, weights := on.out(len(logits), used), on.put(logits), *bias, scoring, 1.5, ids != "given"
    )

    def expected():
        scores = {
            Scoring.SOFTMAX: np.exp(logits - logits.max(1, keepdims=True)),
            Scoring.SQRT_SOFTPLUS: np.sqrt(np.logaddexp(0, logits)),
            Scoring.SIGMOID: maths.sigmoid(logits),
        }[scoring]
        ranks = scores + biases[bias_rows] if ids == "biased" else scores
        best = given if ids == "given" else np.array([maths.best(row, used) for row in ranks])
        own = np.take_along_axis(scores, best, 1)
        return np.hstack([best / experts, 1.5 * own / own.sum(1, keepdims=True)])

    return Result(np.hstack([on.get(chosen) / experts, on.get(weights)]), expected)


@cases(41, width=WIDTHS)
def add_experts(on, random, rows, pick, width):
    total, parts = random.normal(rows, width)[pick], random.normal(50, width)
    places = random.integers(70, size=(rows, 7))[pick]
    on.backend.add_experts(out := on.put(total), on.put(parts), on.put(places), 9)

    def expected():
        in_order = total.astype(np.float32)
        for (row, _), place in np.ndenumerate(places):
            in_order[row] += parts[place - 9].astype(np.float32) if 9 <= place < 59 else 0
        return in_order

    return Result(on.get(out), expected, EQUAL)


@cases(41, width=(1, 77), shape=[(2, 1), (128, 1), (4, 2)])
def pool(on, random, rows, pick, width, shape):
    ratio, halves = shape
    values, gates = random.normal(300, halves * width), random.normal(300, halves * width, deviation=40)
    groups = random.integers(301 - ratio, size=(rows, 2))
    groups[::3, 1] = -1
    groups = groups[pick]
    on.backend.pool(out := on.out(len(groups), width), on.put(values), on.put(gates), on.put(groups), ratio)

    def expected(first, previous):
        both = np.stack([values, gates])
        items = both[:, first : first + ratio, -width:]
        if halves == 2 and previous >= 0:
            items = np.hstack([both[:, previous : previous + ratio, :width], items])
        return (items[0] * maths.softmax(items[1], 0)).sum(0)

    return Result(on.get(out), lambda: [expected(*group) for group in groups])


@cases(41, count=(4, 24), rounds=(1, 20), shape=[(Type.F16, 1031)])
@cases(41, count=[24], rounds=[20], shape=[(Type.F32, 1), (Type.BF16, 77), (Type.Q8_0, 72)])
def stream_weights(on, random, rows, pick, count, rounds, shape):
    type, width = shape
    projection, values = random.weights(on, type, count, 4 * width)
    # 8 bits hold these exactly. In the first rows the epsilon counts.
    streams = random.integers(-127, 128, (rows, 4 * width)) / 64
    streams[:, ::32] = 127 / 64
    streams = (streams * 2.0 ** np.linspace(-9, 30, rows).round()[:, None])[pick]
    base, scale = random.normal(1, count), random.normal(1, 3, deviation=2)
    out, factors = on.out(len(streams), count), on.put(scale[:, : 1 if count == 4 else 3])
    on.backend.stream_weights(out, on.put(streams), projection, on.put(base), factors, rounds, 1e-5, 1e-3)

    def expected():
        parts = maths.stream_weights(maths.norm(streams, 1e-5) @ values().T, base[0], scale[0], rounds, 1e-3)
        return np.hstack([part.reshape(len(streams), -1) for part in parts])

    return Result(on.get(out), expected)


@cases(41, width=WIDTHS)
def read_streams(on, random, rows, pick, width):
    streams, read = random.normal(rows, 4, width)[pick], random.normal(rows, 4)[pick]
    out, weight = on.out(len(read), width), random.normal(1, width)
    on.backend.read_streams(out, on.put(streams), on.put(read), on.put(weight), 0.1)
    return Result(on.get(out), lambda: weight * maths.norm((read[..., None] * streams).sum(1), 0.1))


@cases(41, width=WIDTHS)
def write_streams(on, random, rows, pick, width):
    streams, y, z = (random.normal(rows, *shape)[pick] for shape in ((4, width), (width,), (24,)))
    on.backend.write_streams(out := on.put(streams), on.put(y), on.put(z))
    return Result(on.get(out), lambda: maths.write_streams(streams, y, z[:, 4:8], z[:, 8:].reshape(-1, 4, 4)))


@cases(41, width=WIDTHS)
def engram_gate(on, random, rows, pick, width):
    streams, memory, norms = (
        random.normal(rows, 4, width)[pick],
        random.normal(rows, 5, width)[pick],
        random.normal(2, 4, width),
    )
    on.backend.engram_gate(out := on.put(streams), on.put(memory), *map(on.put, norms), 1e-6)
    # The square root is steep near zero.
    return Result(on.get(out), lambda: maths.engram_gate(streams, memory, norms[0] * norms[1], 1e-6), 1e-4)
