"""Operations that read sequence state from pages."""

import numpy as np

from haloq.native import KEY_TILE, Candidates, Type
from support.operation_cases.case import EQUAL, F32_NOISE, Result, cases
from support.reference import maths

# A fast back end may multiply in 16 bits.
_BF16_NOISE = 0.05


def _rows_of_sequences(rows, lengths):
    """Each row's owner and visible entries: one row a sequence, and the rest at the end of the longest."""
    counts = [rows - len(lengths) + 1 if length == max(lengths) else 1 for length in lengths]
    visible = [np.arange(length - count, length) + 1 for length, count in zip(lengths, counts, strict=True)]
    return np.repeat(np.arange(len(lengths)), counts), np.concatenate(visible)


@cases(131, type=(Type.F32, Type.F16), shape=[(1, 1, 16), (9, 3, 64), (4, 4, 80), (7, 1, 128)])
def attention(on, random, rows, pick, type, shape):
    (heads, key_heads, width), lengths = shape, (1, 64, 65, 200, 127)
    entries = [random.normal(2, length, key_heads, width) for length in lengths]
    owners, visible = (each[pick] for each in _rows_of_sequences(rows, lengths))
    queries, form = (
        random.normal(rows, heads, width, deviation=2)[pick],
        (KEY_TILE, 2 * key_heads * width, type),
    )
    pages = on.empty_pages(lengths, *form)
    positions = on.put(np.concatenate([np.arange(length) for length in lengths]))
    cache = on.describe(pages, np.repeat(np.arange(len(lengths)), lengths), *form)
    on.backend.store_keys(*map(on.put, np.hstack(entries)), positions, cache, width)
    out = on.out(len(queries), heads * width)
    on.backend.attention(
        out, on.put(queries), on.put(visible), on.describe(pages, owners, *form), width, 0.11
    )

    def expected(query, owner, count):
        keys, values = maths.rounded(entries[owner][:, :count], type).repeat(heads // key_heads, axis=2)
        return np.einsum("hs,shd->hd", maths.softmax(0.11 * np.einsum("hd,shd->hs", query, keys)), values)

    tolerance = 2 * F32_NOISE if on.backend.exact else _BF16_NOISE
    return Result(on.get(out), lambda: list(map(expected, queries, owners, visible)), tolerance)


@cases(9, type=(Type.F32, Type.E2M1_32), candidates=Candidates, shape=[(32, 128, 512, 300, 8, 5003)])
@cases(
    71,
    type=(Type.F32, Type.E2M1_32),
    candidates=Candidates,
    shape=[(1, 64, 1, 1, 1, 90), (3, 192, 13, 7, 3, 333)],
)
def select(on, random, rows, pick, type, candidates, shape):
    """All values are small integers, so every score is exact, and many are tied."""
    heads, width, top, top_blocks, block_entries, longest = shape
    lengths = (0, 1, 12, longest, 64, 65)
    kinds = random.integers(-1, 2, (longest // 3, width)).astype(float)
    keys = [kinds[random.integers(len(kinds), size=length)] for length in lengths]
    owners, visible = (each[pick] for each in _rows_of_sequences(rows, lengths))
    queries = random.integers(-1, 2, (rows, heads, width)).astype(float)[pick]
    head_weights = random.integers(-2, 3, (rows, heads)).astype(float)[pick]
    others = random.normal(rows, longest)[pick]
    given = np.array(
        [
            maths.best_blocks(each[:n], block_entries, top_blocks)
            for each, n in zip(others, visible, strict=True)
        ]
    )
    blocks = (
        on.put(given) if candidates == Candidates.RESTRICT else on.out(len(queries), top_blocks, Type.I32)
    )
    on.backend.select(
        out := on.out(len(queries), top, Type.I32),
        on.packed(queries.reshape(-1, width), type),
        on.put(head_weights),
        on.put(visible),
        on.paged(keys, owners, 50, type),
        candidates,
        None if candidates == Candidates.NONE else blocks,
        block_entries,
    )

    def expected(row):
        scores = head_weights[row] @ np.maximum(queries[row] @ keys[owners[row]][: visible[row]].T, 0)
        if candidates == Candidates.RESTRICT:
            scores = maths.inside_blocks(scores, block_entries, given[row])
        chosen = (
            maths.best_blocks(scores, block_entries, top_blocks) if candidates == Candidates.CHOOSE else []
        )
        return np.r_[maths.best(scores, top), chosen]

    found = np.hstack([on.get(out), on.get(blocks)]) if candidates == Candidates.CHOOSE else on.get(out)
    return Result(found, lambda: list(map(expected, range(len(queries)))), EQUAL)


@cases(7, types=[(Type.E4M3_32, Type.E2M1_16)], entries=["selected"], shape=[(64, 512, 128, 512, 700)])
@cases(7, types=[(Type.E4M3_TAIL,) * 2], entries=["all"], shape=[(5, 512, 128, 1, 2050)])
@cases(
    37,
    types=[(Type.F32,) * 2, (Type.BF16,) * 2, (Type.E4M3_32, Type.E2M1_16), (Type.E4M3_TAIL,) * 2],
    entries=("none", "selected", "all"),
    shape=[(1, 64, 1, 1, 40), (7, 192, 70, 67, 150)],
)
def sparse_attention(on, random, rows, pick, types, entries, shape):
    heads, width, window_rows, top, longest = shape
    lengths = (0, 1, longest, 33)
    window, stored = (
        random.normal(window_rows + 9, width),
        [random.normal(length, width) for length in lengths],
    )
    ranges = np.stack([random.integers(10, size=rows), random.integers(window_rows, size=rows) + 1], 1)[pick]
    owners, visible = _rows_of_sequences(rows, lengths)
    selected = np.array([maths.best(random.normal(count), top) for count in visible])[pick]
    owners, visible = owners[pick], visible[pick]
    queries, sinks = (
        random.normal(rows, heads, width, deviation=2)[pick],
        random.normal(1, heads, deviation=3),
    )
    sinks[0, 1:3] = [120, -120][: heads - 1]
    on.backend.sparse_attention(
        out := on.out(len(queries), heads * width),
        on.put(queries),
        on.put(sinks),
        on.packed(window, types[0]),
        on.put(ranges),
        None if entries == "none" else on.paged(stored, owners, 32, types[1]),
        on.put(selected) if entries == "selected" else None,
        on.put(visible) if entries == "all" else None,
    )

    def expected(row):
        (first, count), chosen = ranges[row], selected[row]
        which = {"none": [], "selected": chosen[chosen >= 0], "all": slice(visible[row])}[entries]
        seen = (
            maths.rounded(window[first : first + count], types[0]),
            maths.rounded(stored[owners[row]][which], types[1]),
        )
        return maths.attend_with_sinks(queries[row], np.vstack(seen), sinks[0])

    tolerance = 2 * F32_NOISE if on.backend.exact else _BF16_NOISE
    return Result(on.get(out), lambda: list(map(expected, range(len(queries)))), tolerance)


@cases(11, type=[Type.F32, Type.E4M3_32])
def extend_recent(on, random, rows, pick, type, kept=5, width=96):
    """Its rows are sequences. Each gets fewer or more new rows than are kept, and then one more."""
    history = random.normal(rows, 5 * kept, width)[pick]
    firsts, lengths = random.integers(kept, 2 * kept, rows)[pick], (1 + np.arange(rows))[pick]
    pages = on.empty_pages([kept] * len(history), kept, width, type)

    def extend(starts, counts):
        """Returns the end of each sequence's joined rows."""
        owners = np.arange(len(history)).repeat(counts)
        positions = np.concatenate([start + np.arange(n) for start, n in zip(starts, counts, strict=True)])
        joined = on.out(len(owners) + kept * len(history), width, type)
        recent = on.describe(pages, owners, kept, width, type)
        on.backend.extend_recent(joined, on.put(history[owners, positions]), on.put(positions), recent)
        places = (counts + kept).cumsum()[:, None] + np.arange(-kept - 1, 0)
        on.backend.gather(out := on.out(places.size, width), joined, on.put(places.ravel()))
        return on.get(out).reshape(len(history), -1)

    extend(np.zeros_like(firsts), firsts)
    ends = firsts + lengths
    found = np.hstack([extend(firsts, lengths), extend(ends, np.ones_like(ends))])

    def expected():
        places = ends[:, None] + np.r_[-kept - 1 : 0, -kept:1]
        return maths.rounded(history[np.arange(len(history))[:, None], places].reshape(-1, width), type)

    return Result(found, expected, EQUAL)
