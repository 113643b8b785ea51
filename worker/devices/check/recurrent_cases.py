"""Cases for the delta net, and for the gates and short memories that go with it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from haloq.native import DELTA_CHUNK, Pages, Tensor, Type, delta_state_width
from haloq.worker.devices.check.operands import Operands
from haloq.worker.devices.check.row_cases import Rows

_LENGTH = 2 * DELTA_CHUNK + 3


def norm_heads(o: Operands, rows: int, heads: int, width: int, pairs: int) -> Rows:
    """Without rotation, each head has a weight of its own."""
    out, x = o.output(rows, heads * (width + 1)), o.input(rows, heads * 2 * width, 30)
    weight = o.tensor(o.normal(1, width if pairs else heads * width, 30))
    o.backend.norm_heads(out, x, weight, o.input(rows, 2 * pairs) if pairs else None, heads, width, 0.5)
    return o.read(out)


def gated_streams(o: Operands, rows: int, count: int, width: int) -> Rows:
    streams, gates = o.input(rows, count * width), o.input(rows, count * width, 3)
    y, matches = o.output(rows, width), o.output(rows, count)
    o.backend.match_streams(matches, streams, gates)
    o.backend.blend_streams(y, streams, gates)
    o.backend.sigmoid_gate(y, o.input(rows, 1))
    o.backend.fence()  # or both would run in the kernel for fused rows
    o.backend.sigmoid_gate(streams, gates)
    o.backend.inject_streams(streams, y, matches, 2)
    return o.read(streams)


def expand_blocks(o: Operands, rows: int, top: int, ratio: int, tail: int) -> Rows:
    out, blocks = o.output(rows, top * ratio + tail, int), o.rows(o.random.integers(-1, 999, (rows, top)))
    o.backend.expand_blocks(out, blocks, o.rows(np.linspace(0, 2 * top * ratio + 1, rows).astype(int)), ratio)
    return o.read(out)


class _Sequences:
    """Here a row of the case is a whole sequence. Another batch is also cut into other passes."""

    def __init__(self, o: Operands, rows: int) -> None:
        self._o, self._rows, self._count = o, rows, len(range(rows)[o.keep])
        self._span = slice(0)
        self._tables: dict[str, Tensor] = {}

    def normal(self, width: int, deviation: float = 1) -> NDArray[np.float32]:
        values = self._o.normal(self._rows * _LENGTH, width, deviation)
        return values.reshape(self._rows, _LENGTH, width)[self._o.keep]

    def now(self, values: NDArray[np.number]) -> Tensor:
        """The rows of the current pass."""
        return self._o.tensor(values[:, self._span].reshape(-1, values.shape[2]))

    def pages(self, name: str, page_entries: int, width: int, pages: int = 1) -> Pages:
        """They start full of NaNs."""
        o = self._o
        if name not in self._tables:
            entries = o.empty(Type.F32, self._count * pages * page_entries, width)
            o.backend.upload(entries, np.full(entries.nbytes, 255, np.uint8))
            self._tables[name] = o.page_table(entries, self._count, page_entries)
        owners = sorted([*range(self._count)] * (self._span.stop - self._span.start))
        return o.pages(self._tables[name], owners, page_entries, width, Type.F32)

    def keep_recent(self, x: Tensor, ring: Pages, size: int) -> None:
        positions = np.arange(self._span.start, self._span.stop)
        indices = np.where(positions >= self._span.stop - size, positions % size, -1)
        self._o.backend.store_entries(x, self._o.tensor(np.tile(indices, self._count)), ring)

    def run(self, width: int, launch: Callable[[Tensor, Tensor], None]) -> Rows:
        """`launch` takes the output and the positions."""
        results, starts = [], sorted({0, self._count, self._count + 1, DELTA_CHUNK * self._count % _LENGTH})
        for start, stop in zip(starts, [*starts[1:], _LENGTH], strict=True):
            self._span = slice(start, stop)
            out = self._o.tensor(np.full((self._count * (stop - start), width), 77.0))
            launch(out, self._o.tensor([*range(start, stop)] * self._count))
            results.append(self._o.read(out).reshape(self._count, -1))
        return np.hstack(results)


def convolve(o: Operands, rows: int, width: int, taps: int, dilation: int) -> Rows:
    sequences, reach = _Sequences(o, rows), (taps - 1) * dilation
    values, weights = sequences.normal(width), o.tensor(o.normal(taps, width))

    def launch(out: Tensor, positions: Tensor) -> None:
        x, ring = sequences.now(values), sequences.pages("ring", reach, width)
        o.backend.convolve(out, x, weights, positions, ring, dilation)
        sequences.keep_recent(x, ring, reach)

    return sequences.run(width, launch)


def pool_recent(o: Operands, rows: int, width: int, ratio: int, gated: bool) -> Rows:
    sequences, biases = _Sequences(o, rows), o.tensor(o.normal(ratio, width)) if gated else None
    values = sequences.normal(2 * width if gated else width, 2)

    def launch(out: Tensor, positions: Tensor) -> None:
        x, ring = sequences.now(values), sequences.pages("ring", ratio, values.shape[2])
        o.backend.pool_recent(out, x, biases, positions, ring, ratio)
        sequences.keep_recent(x, ring, ratio)

    return sequences.run(width, launch)


def delta_net(o: Operands, rows: int, key_heads: int, key_width: int, value_width: int, bound: float) -> Rows:
    """With a bound on the decay, each channel has its own."""
    sequences, heads = _Sequences(o, rows), 2
    widths = [key_heads * key_width] * 2 + [heads * value_width, heads, heads * key_width if bound else heads]
    inputs = [sequences.normal(width) for width in widths]
    learned = o.tensor(o.normal(1, widths[4]) - 2), o.tensor(-np.exp(o.normal(1, heads, 0.5)))

    def launch(out: Tensor, positions: Tensor) -> None:
        queries, keys, values, strengths, decays = map(sequences.now, inputs)
        key_ring = sequences.pages("keys", DELTA_CHUNK, keys.width)
        decay_ring = sequences.pages("decays", DELTA_CHUNK, decays.width)
        state = sequences.pages("state", 2, delta_state_width(key_width, value_width), pages=2)
        operands = out, queries, keys, values, strengths, decays, *learned, positions
        o.backend.delta_net(*operands, key_ring, decay_ring, state, 1, key_width, bound)
        sequences.keep_recent(keys, key_ring, DELTA_CHUNK)
        sequences.keep_recent(decays, decay_ring, DELTA_CHUNK)

    return sequences.run(heads * value_width, launch)
