"""Cases for the operations on sequence state. Each returns one row for each row of its batch."""

import numpy as np

from haloq.native import KEY_TILE, Candidates, Type, row_bytes
from haloq.worker.devices.check.operands import Operands
from haloq.worker.devices.check.row_cases import Rows

_SEQUENCES = 3
_PAGE_ENTRIES = 32


def _owners(rows: int) -> list[int]:
    """One row, then two sequences of unequal length."""
    return [0 if row == 0 else 1 if row < 2 * rows // 3 else 2 for row in range(rows)]


def attention(
    o: Operands, type: Type, rows: int, heads: int, key_heads: int, head_width: int, pages: int = 2
) -> Rows:
    """The rest of each last page is never written, and holds NaNs."""
    length, width = (pages - 1) * KEY_TILE + 21, key_heads * head_width
    cache = o.empty(type, _SEQUENCES * pages * KEY_TILE, 2 * width)
    o.backend.upload(cache, np.full((cache.rows, row_bytes(type, 2 * width)), 255, np.uint8))
    table = o.page_table(cache, _SEQUENCES, KEY_TILE)
    keys, values = (o.tensor(o.normal(_SEQUENCES * length, width)) for _ in range(2))
    writers = o.pages(table, sorted([*range(_SEQUENCES)] * length), KEY_TILE, 2 * width, type)
    o.backend.store_keys(keys, values, o.tensor([*range(length)] * _SEQUENCES), writers, head_width)

    visible = o.random.integers(1, length + 1, rows)
    visible[:2] = 1, length
    readers = o.pages(table, _owners(rows)[o.keep], KEY_TILE, 2 * width, type)
    out, queries = o.output(rows, heads * head_width), o.input(rows, heads * head_width)
    o.backend.attention(out, queries, o.rows(visible), readers, head_width, 2 * head_width**-0.5)
    return o.read(out)


def store_entries(o: Operands, type: Type, rows: int, width: int) -> Rows:
    entries = o.packed(type, o.normal(_SEQUENCES * 2 * _PAGE_ENTRIES, width))
    owners, indices = np.array(_owners(rows)), o.random.permutation(2 * _PAGE_ENTRIES)[:rows]
    pages = o.pages(
        o.page_table(entries, _SEQUENCES, _PAGE_ENTRIES), list(owners[o.keep]), _PAGE_ENTRIES, width, type
    )
    o.backend.store_entries(o.input(rows, width), o.rows(np.where(np.arange(rows) == 2, -1, indices)), pages)
    places = (2 * owners + 1 - indices // _PAGE_ENTRIES) * _PAGE_ENTRIES + indices % _PAGE_ENTRIES
    return np.asarray(o.read(entries)[places[o.keep]])


def extend_recent(o: Operands, type: Type, sequences: int, kept: int, width: int) -> Rows:
    """Its rows are sequences, with fewer and with more new rows than are kept."""
    lengths, firsts = 1 + np.arange(sequences) * (kept - 1) // 2, o.random.integers(50, size=sequences)
    news, olds = [o.normal(int(n), width) for n in lengths][o.keep], o.normal(sequences, kept * width)[o.keep]
    lengths, firsts, recent = lengths[o.keep], firsts[o.keep], o.packed(type, olds.reshape(-1, width))
    owners = np.arange(len(lengths)).repeat(lengths)
    pages = o.pages(o.page_table(recent, len(lengths), kept), list(owners), kept, width, type)
    positions = np.concatenate([first + np.arange(n) for first, n in zip(firsts, lengths, strict=True)])
    joined = o.empty(type, len(owners) + kept * len(lengths), width)
    o.backend.extend_recent(joined, o.tensor(np.vstack(news)), o.tensor(positions), pages)
    parts = np.split(o.read(joined), (lengths + kept).cumsum()[:-1])
    most_rows = kept + 1 + (sequences - 1) * (kept - 1) // 2
    padded = [np.pad(part, ((0, most_rows - len(part)), (0, 0))).ravel() for part in parts]
    return np.hstack([padded, o.read(recent).reshape(len(lengths), -1)])


def sparse_attention(
    o: Operands, window_type: Type, entry_type: Type | None, rows: int, heads: int, width: int, top: int = 0
) -> Rows:
    """With a `top`, rows are turned and attend to a selection of the global entries. Otherwise, to all."""
    length = 2 * _PAGE_ENTRIES
    window = o.packed(window_type, o.normal(40, width))
    ranges = np.stack([o.random.integers(0, 15, rows), o.random.integers(1, 26, rows)], 1)
    pages = selected = visible = None
    if entry_type is not None:
        entries = o.packed(entry_type, o.normal(_SEQUENCES * length, width))
        table = o.page_table(entries, _SEQUENCES, _PAGE_ENTRIES)
        pages = o.pages(table, _owners(rows)[o.keep], _PAGE_ENTRIES, width, entry_type)
        counts = np.linspace(0, top or length - 1, rows).astype(int)
        chosen = np.sort([o.random.permutation(length)[:top] for _ in range(rows)])
        selected = o.rows(np.where(np.arange(top) < counts[:, None], chosen, -1)) if top else None
        visible = None if top else o.rows(counts)
    out, queries = o.output(rows, heads * width), o.input(rows, heads * width, 2)
    sinks = o.tensor(o.normal(1, heads, 3))
    angles = o.input(rows, 38, 0.7) if top else None
    o.backend.sparse_attention(out, queries, sinks, window, o.rows(ranges), pages, selected, visible, angles)
    return o.read(out)


def rounded_attention(o: Operands, rows: int, heads: int, width: int) -> Rows:
    """Near a tie, two back ends round apart. So a row gets the number of values unlike `pack`'s."""
    window = o.packed(
        Type.F32, o.normal(9, width) * np.exp2(o.random.integers(-18, 9, width), dtype=np.float32)
    )
    queries, ranges, sinks = (
        o.normal(rows, heads * width),
        o.rows([(0, 9)] * rows),
        o.tensor(o.normal(1, heads)),
    )
    outs = [o.output(rows, heads * width) for _ in range(2)]
    for out, rounds in zip(outs, (False, True), strict=True):
        o.backend.sparse_attention(
            out, o.rows(queries), sinks, window, ranges, None, None, None, None, rounds
        )
    o.backend.gather(outs[0], o.packed(Type.E4M3_32, o.read(outs[0])[:, : heads * width]), None)
    return np.asarray((o.read(outs[0]) != o.read(outs[1])).sum(axis=1, keepdims=True))


def select(o: Operands, type: Type, rows: int, heads: int, width: int, pages: int, top: int) -> Rows:
    """Small whole numbers make every score exact in any arithmetic, and make ties."""

    def whole(*shape: int) -> Rows:
        return o.random.integers(-3, 4, shape).astype(np.float32)

    length, block_entries = pages * _PAGE_ENTRIES, 8
    table = o.page_table(o.packed(type, whole(_SEQUENCES * length, width)), _SEQUENCES, _PAGE_ENTRIES)
    keys = o.pages(table, _owners(rows)[o.keep], _PAGE_ENTRIES, width, type)
    counts = o.random.integers(length, size=rows)
    counts[:4] = length, 0, 1, top
    visible, blocks = o.rows(counts), o.output(rows, top // block_entries + 3, int)
    results = []
    for candidates in (Candidates.NONE, Candidates.CHOOSE, Candidates.RESTRICT):
        queries = o.packed(type, whole(rows, heads, width)[o.keep].reshape(-1, width))
        selected, weights = o.output(rows, top, int), o.rows(whole(rows, heads))
        o.backend.select(selected, queries, weights, visible, keys, candidates, blocks, block_entries)
        results.append(o.read(selected))
    return np.hstack([*results, o.read(blocks)])
