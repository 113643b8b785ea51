"""Products with weights."""

import numpy as np

from haloq.native import Type
from haloq.worker.files.tensor_types import WEIGHT_TYPES
from support.operation_cases.case import EQUAL, F32_NOISE, Result, cases
from support.reference import maths

FLOATS = (Type.F32, Type.F16, Type.BF16)
QUANTISED = tuple(Type[name] for name in WEIGHT_TYPES if Type[name] not in FLOATS)
# One for each way in which the CPU's products read codes.
_CODINGS = (Type.Q8_0, Type.IQ2_XXS, Type.Q2_K, Type.Q4_K, Type.Q6_K)
# Rounding a block of 32 normal values to 8 bits errs by 0.55% of their size. Six times that is never seen.
_INT8_NOISE = 6 * 0.0055


# With 1,100 rows of 10,240 values, the CPU's workspace holds only some of them at a time.
@cases(1100, type=[Type.Q8_0], shape=[(10_240, 3)])
@cases(19, type=(Type.F16, *_CODINGS), shape=[(8448, 33)])
@cases(277, type=_CODINGS, shape=[(256, 1), (768, 101)])
@cases(19, type=[type for type in QUANTISED if type not in _CODINGS], shape=[(768, 37)])
@cases(19, type=(Type.Q5_1, Type.IQ4_NL, Type.MXFP4), shape=[(160, 37)])
@cases(19, type=[Type.NVFP4], shape=[(320, 37)])
@cases(277, type=[Type.Q8_0], shape=[(32, 17), (544, 64)])
@cases(277, type=FLOATS, shape=[(1, 1), (37, 101), (531, 24)])
def matmul(on, random, rows, pick, type, shape):
    width, outputs = shape
    weight, values = random.weights(on, type, outputs, width)
    x = random.normal(rows, width)
    x[1] = 0
    on.backend.matmul(out := on.out(len(x[pick]), outputs), on.put(x[pick]), weight)
    return Result(on.get(out), lambda: x[pick] @ values().T, F32_NOISE if on.backend.exact else _INT8_NOISE)


@cases(277, type=(Type.Q8_0, Type.F16), shape=[(3, 96, 37), (70, 160, 2)])
def matmul_in_parts(on, random, rows, pick, type, shape):
    parts, width, outputs = shape
    weight, values = random.weights(on, type, parts * outputs, width)
    x = random.normal(rows, parts, width)[pick]
    on.backend.matmul(out := on.out(len(x), parts * outputs), on.put(x), weight)
    return Result(
        on.get(out),
        lambda: np.einsum("rpw,pow->rpo", x, values().reshape(parts, outputs, width)),
        F32_NOISE if on.backend.exact else _INT8_NOISE,
    )


@cases(19, types=[(Type.Q8_0, Type.F16, Type.Q8_0), (Type.Q4_K,) * 4])
def matmuls(on, random, rows, pick, types):
    weights = [random.weights(on, type, 37 - 9 * index, 256) for index, type in enumerate(types)]
    x = random.normal(rows, 256)[pick]
    outs = [on.out(len(x), weight.rows) for weight, _ in weights]
    on.backend.matmuls(outs, on.put(x), [weight for weight, _ in weights])
    return Result(
        np.hstack([on.get(out) for out in outs]),
        lambda: np.hstack([x @ values().T for _, values in weights]),
        F32_NOISE if on.backend.exact else _INT8_NOISE,
    )


@cases(61, type=QUANTISED)
def matmul_of_inputs_that_need_no_rounding(on, random, rows, pick, type):
    weight, values = random.weights(on, type, 75, 768)
    x = random.integers(-127, 128, (rows, 768)) / 64
    x[:, 5::32], x[1], x[2] = 127 / 64, 127 / 64, -127 / 64  # the last two give the largest sums
    on.backend.matmul(out := on.out(len(x[pick]), 75), on.put(x[pick]), weight)
    return Result(on.get(out), lambda: x[pick] @ values().T)


@cases(61, count=[7, 300])
def group_pairs(on, random, rows, pick, count, used=3):
    """Places depend on the batch, so a row's result is the expert that has each of its places."""
    ids = np.sort([random.permutation(count)[:used] for _ in range(rows)])[pick]
    outs = on.out(ids.size, 1, Type.I32), on.out(*ids.shape, Type.I32), on.out(1, count + 1, Type.I32)
    on.backend.group_pairs(*outs, on.put(ids), tally := on.put(np.ones((2, count), int)))
    pairs, places, [starts] = map(on.get, outs)
    order, sizes = ids.argsort(axis=None, kind="stable"), np.bincount(ids.ravel(), minlength=count)
    assert np.array_equal(pairs.ravel(), order) and np.array_equal(places.ravel(), order.argsort())
    assert np.array_equal(on.get(tally), [1 + sizes, 1 + (sizes > 0)])
    return Result(starts.searchsorted(places, side="right") - 1, lambda: ids, EQUAL)


@cases(700, types=[(Type.Q8_0,) * 3], shape=[(32, 2048)])
@cases(37, types=[(Type.Q8_0,) * 3, (Type.F32, Type.Q8_0, Type.BF16)], shape=[(96, 160)])
@cases(
    37, types=[(Type.IQ2_XXS, Type.IQ2_XXS, Type.Q2_K), (Type.Q4_K, Type.F16, Type.Q6_K)], shape=[(512, 256)]
)
def experts(on, random, rows, pick, types, shape):
    (width, hidden), used, count = shape, 2, 5
    sizes = (hidden, width), (hidden, width), (width, hidden)
    matrices = [
        [random.weights(on, type, *size) for type, size in zip(types, sizes, strict=True)]
        for _ in range(count)
    ]
    x, weights = random.normal(rows, width)[pick], 1 + random.normal(rows, used, deviation=0.1)[pick]
    ids = np.array([(0, 1 + row % 3 if row else 4) for row in range(rows)])[pick].reshape(-1)
    pairs = ids.argsort(kind="stable")
    table = np.array([[each.address for each, _ in own] for own in matrices], np.int64)
    sorting = on.put(pairs), on.put([np.append(0, np.bincount(ids, minlength=count).cumsum())])
    out = on.out(len(pairs), width)
    on.backend.experts(
        out, on.put(x), on.put(weights), *sorting, on.raw(table, Type.I64, 3), 0, hidden, *types, 1.5
    )

    def expected():
        by_pair = np.empty((len(ids), width))
        for expert, own in enumerate(matrices):
            (gate, up, down), chosen = (values() for _, values in own), (ids == expert).nonzero()[0]
            inputs = x[chosen // used]
            by_pair[chosen] = (
                weights.reshape(-1, 1)[chosen] * maths.swiglu(inputs @ gate.T, inputs @ up.T, 1.5) @ down.T
            )
        return by_pair

    found = on.get(out)[pairs.argsort()].reshape(len(x), -1)
    return Result(found, expected, F32_NOISE if on.backend.exact else 3 * _INT8_NOISE)
