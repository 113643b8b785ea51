"""The delta net, and the gates and short memories that go with it."""

import numpy as np

from haloq.native import DELTA_CHUNK, Type, delta_state_width
from support.operation_cases.case import EQUAL, F32_NOISE, Result, cases
from support.reference import maths, recurrent

_LENGTH = 27


@cases(41, shape=[(1, 2, 1), (3, 40, 7), (2, 256, 32), (4, 301, 0)])
def norm_heads(on, random, rows, pick, shape):
    heads, width, pairs = shape
    x, angles = random.normal(rows, heads, 2 * width)[pick], random.normal(rows, pairs, deviation=9)[pick]
    weight = random.normal(1 if pairs else heads, width)
    turns = on.put(np.stack([np.cos(angles), np.sin(angles)], -1)) if pairs else None
    out = on.out(len(x), heads * width)
    on.backend.norm_heads(out, on.put(x), on.put(weight[None]), turns, heads, width, 0.3)
    return Result(
        on.get(out), lambda: recurrent.rotate_halves(weight * maths.norm(x[..., :width], 0.3), angles)
    )


@cases(41, shape=[(1, 1), (1101, 1), (37, 37)])
def sigmoid_gate(on, random, rows, pick, shape):
    x, gates = random.normal(rows, shape[0])[pick], random.normal(rows, shape[1], deviation=50)[pick]
    on.backend.sigmoid_gate(out := on.put(x), on.put(gates))
    return Result(on.get(out), lambda: x * maths.sigmoid(gates))


@cases(41, shape=[(2, 1), (3, 37), (4, 1101)])
def blend_streams(on, random, rows, pick, shape):
    streams, gates = random.normal(2, rows, *shape, deviation=3)[:, pick]
    on.backend.blend_streams(out := on.out(len(streams), shape[1]), on.put(streams), on.put(gates))
    return Result(on.get(out), lambda: (maths.sigmoid(gates) * streams).mean(1))


@cases(41, shape=[(2, 1), (3, 37), (4, 1101)])
def inject_streams(on, random, rows, pick, shape):
    streams, y, gates = (random.normal(rows, *each)[pick] for each in (shape, (1, shape[1]), (shape[0], 1)))
    on.backend.inject_streams(out := on.put(streams), on.put(y), on.put(gates), 1.5)
    return Result(on.get(out), lambda: streams + 1.5 * maths.sigmoid(gates) * y)


@cases(41, shape=[(2, 1), (3, 37), (4, 301)])
def match_streams(on, random, rows, pick, shape):
    queries, keys = random.integers(-2, 3, (2, rows, *shape)).astype(float)[:, pick]
    on.backend.match_streams(out := on.out(len(keys), shape[0]), on.put(queries), on.put(keys))
    return Result(on.get(out), lambda: recurrent.signed_root((queries * keys).sum(-1) / shape[1] ** 0.5))


@cases(41, ratio=(1, 4, 7), tail=(False, True))
def expand_blocks(on, random, rows, pick, ratio, tail):
    top, positions = 3, np.arange(rows)[pick]
    blocks = np.array([maths.best(random.normal((row + 1) // ratio), top) for row in range(rows)])[pick]
    out = on.out(len(blocks), top * ratio + tail * (ratio - 1), Type.I32)
    on.backend.expand_blocks(out, on.put(blocks), on.put(positions), ratio)

    def expected(chosen, position):
        unfinished = [(position + 1) // ratio] * tail
        seen = [each for each in range(position + 1) if each // ratio in [*chosen, *unfinished]]
        return seen + [-1] * (out.width - len(seen))

    return Result(on.get(out), lambda: list(map(expected, blocks, positions)), EQUAL)


def _in_passes(on, inputs, width, rings, launch):
    """A row of the case is a whole sequence. Each other batch is also cut into other passes.

    `rings` gives the size of the ring of some inputs. `launch` takes the output, the inputs, the positions,
    those rings, and the rows' owners.
    """
    count, random = len(inputs[0]), np.random.default_rng(len(inputs[0]))
    forms = {index: (size, inputs[index][0, 0].size, Type.F32) for index, size in rings.items()}
    pages = {index: on.empty_pages([1] * count, *form) for index, form in forms.items()}
    done, result = np.zeros(count, int), np.empty((count, _LENGTH, width), np.float32)
    while done.min() < _LENGTH:
        stops = np.minimum(done + random.choice([1, 1, 2, 7, 8, 19], count), _LENGTH)
        owners, positions = (
            (done[:, None] <= np.arange(_LENGTH)) & (np.arange(_LENGTH) < stops[:, None])
        ).nonzero()
        tensors, out = [on.put(each[owners, positions]) for each in inputs], on.out(len(owners), width)
        earlier = {index: on.describe(pages[index], owners, *form) for index, form in forms.items()}
        launch(out, *tensors, on.put(positions), *earlier.values(), owners)
        for index, size in rings.items():
            slots = np.where(positions >= stops[owners] - size, positions % size, -1)
            on.backend.store_entries(tensors[index], on.put(slots), earlier[index])
        result[owners, positions], done = on.get(out), stops
    return result.reshape(count, -1)


@cases(9, shape=[(1, 1, 1), (37, 4, 1), (1101, 4, 3)])
def convolve(on, random, rows, pick, shape):
    width, count, dilation = shape
    x, taps = random.normal(rows, _LENGTH, width)[pick], random.normal(count, width)

    def launch(out, x, positions, ring, _):
        on.backend.convolve(out, x, on.put(taps), positions, ring, dilation)

    found = _in_passes(on, [x], width, {0: max((count - 1) * dilation, 1)}, launch)
    return Result(found, lambda: [recurrent.convolved(each, taps, dilation) for each in x])


@cases(9, ratio=(1, 4, 5), gated=(False, True))
def pool_recent(on, random, rows, pick, ratio, gated):
    x, biases = random.normal(rows, _LENGTH, 1 + gated, 37, deviation=3)[pick], random.normal(ratio, 37)

    def launch(out, x, positions, ring, _):
        on.backend.pool_recent(out, x, on.put(biases) if gated else None, positions, ring, ratio)

    def expected(own):
        out = np.zeros((_LENGTH, 37))
        out[ratio - 1 :: ratio] = recurrent.pooled(own[:, 0], ratio, own[:, 1] if gated else None, biases)
        return out

    return Result(_in_passes(on, [x], 37, {0: max(ratio - 1, 1)}, launch), lambda: list(map(expected, x)))


@cases(7, shape=[(1, 3, 5, 37), (2, 4, 16, 8)], decay=("head", "channel", "bounded"))
@cases(6, shape=[(1, 1, 128, 64)], decay=("bounded",))
def delta_net(on, random, rows, pick, shape, decay):
    key_heads, heads, key_width, value_width = shape
    channels, bound = 1 if decay == "head" else key_width, -5.0 * (decay == "bounded")
    shapes = [(key_heads, key_width)] * 2 + [(heads, value_width), (heads, 1), (heads, channels)]
    inputs = [random.normal(rows, _LENGTH, *each)[pick] for each in shapes]
    inputs[4][:, 11:14] += 30  # forgets so fast that a quotient of decays would overflow
    biases, rates = random.normal(heads, channels) - 3, -np.exp(random.normal(heads, 1))
    form = 2, delta_state_width(key_width, value_width), Type.F32
    state = on.empty_pages([3 + heads] * len(inputs[0]), *form)

    def launch(out, *operands):
        *given, positions, keys, decays, owners = operands
        learned, pages = (on.put(biases[None]), on.put(rates[None])), on.describe(state, owners, *form)
        on.backend.delta_net(out, *given, *learned, positions, keys, decays, pages, 3, key_width, bound)

    def expected(*own):
        return recurrent.delta_rule(*own[:4], recurrent.log_decays(own[4] + biases, rates, bound))

    found = _in_passes(on, inputs, heads * value_width, {1: DELTA_CHUNK, 4: DELTA_CHUNK}, launch)
    return Result(found, lambda: list(map(expected, *inputs)), F32_NOISE)
