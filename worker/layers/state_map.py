"""The kinds of state that a layer can declare, and where they lie in a sequence's pages."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from haloq.native import KEY_TILE, Type, row_bytes
from haloq.worker.memory.needs import StateShape

_ALIGNMENT = 64


class Entries(NamedTuple):
    """One for every `ratio` positions. They are only appended to, so sequences can share them."""

    width: int
    type: Type
    ratio: int = 1


class Ring(NamedTuple):
    """The rows of the last few positions."""

    rows: int
    width: int
    type: Type = Type.F32


class Matrices(NamedTuple):
    """So many F32 rows, which every token may rewrite. Together they may be larger than a page."""

    rows: int
    width: int


class Borrowed:
    """What the last block before this one holds under the same name."""


Held = Entries | Ring | Matrices | Borrowed


class Paging(NamedTuple):
    least_tokens: int = KEY_TILE  # of a page
    # Where entries are small, a page takes more tokens, until so many pages could hold all the rings.
    ring_pages: int | None = None
    order: tuple[str, ...] = ()  # of the names in a page. Without one, block follows block


class Region(NamedTuple):
    fixed_pages: range | None  # None for growing pages
    offset: int
    page_entries: int
    width: int
    type: Type = Type.F32
    first: int = 0  # among the entries of those pages


class StateMap:
    def __init__(
        self, declared: Sequence[Mapping[str, Held]], context: int, paging: Paging | None = None
    ) -> None:
        """`declared` has each block's state by name."""
        least_tokens, ring_pages, order = paging or Paging()
        held = {(layer, name): each for layer, own in enumerate(declared) for name, each in own.items()}
        if order:
            held = dict(sorted(held.items(), key=lambda item: order.index(item[0][1])))
        entries = {key: each for key, each in held.items() if isinstance(each, Entries)}
        rings = {key: each for key, each in held.items() if isinstance(each, Ring)}
        matrices = {key: each for key, each in held.items() if isinstance(each, Matrices)}
        regions: dict[tuple[int, str], Region] = {}

        unbroken = [_bytes(*ring) for ring in rings.values()]
        least_bytes = max([*unbroken, sum(unbroken) // ring_pages]) if ring_pages else 0
        page_tokens = (
            math.lcm(least_tokens, *(each.ratio for each in entries.values())) if entries else context
        )
        while (
            0 < sum(_bytes(page_tokens // e.ratio, e.width, e.type) for e in entries.values()) < least_bytes
        ):
            page_tokens *= 2
        page_bytes = 0
        for key, (width, type, ratio) in entries.items():
            regions[key] = Region(None, page_bytes, page_tokens // ratio, width, type)
            page_bytes += _bytes(page_tokens // ratio, width, type)
        page_bytes = max(
            [page_bytes, least_bytes, *unbroken, *(_bytes(1, m.width) for m in matrices.values())]
        )

        filled: list[int] = []  # the bytes in use of each fixed page
        for width in sorted({each.width for each in matrices.values()}):
            in_page, first_page, count = page_bytes // (4 * width), len(filled), 0
            for key, each in matrices.items():
                if each.width == width:
                    pages = range(first_page + count // in_page, first_page - (-count - each.rows) // in_page)
                    regions[key] = Region(pages, 0, in_page, width, first=count % in_page)
                    count += each.rows
            filled += [_bytes(min(in_page, count - done), width) for done in range(0, count, in_page)]
        for key, ring in sorted(rings.items(), key=lambda item: -_bytes(*item[1])):
            size = _bytes(*ring)
            page = next((page for page, used in enumerate(filled) if used + size <= page_bytes), len(filled))
            filled += [0] * (page == len(filled))
            regions[key] = Region(range(page, page + 1), filled[page], *ring)
            filled[page] += size
        last: dict[str, Region] = {}
        for layer, own in enumerate(declared):
            for name in own:
                last[name] = regions[layer, name] = regions.get((layer, name)) or last[name]
        self.regions = [{name: regions[layer, name] for name in own} for layer, own in enumerate(declared)]
        self.shape = StateShape(page_bytes, page_tokens, len(filled))


def _bytes(rows: int, width: int, type: Type = Type.F32) -> int:
    return -(-rows * row_bytes(type, width) // _ALIGNMENT) * _ALIGNMENT
