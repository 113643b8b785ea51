"""Where each part of a DeepSeek sequence's state lies in its pages."""

from dataclasses import dataclass

from haloq.native import Pages, Tensor, Type, row_bytes
from haloq.worker.files.layouts import DeepseekLayout
from haloq.worker.files.layouts.deepseek import V4_INDEXED_RATIO
from haloq.worker.memory.needs import StateShape

_LEAST_PAGE_TOKENS = 128
_V4_PACKED_ROPE_SIZE = 64


@dataclass(frozen=True)
class Region:
    """Rows in a page. `page` numbers the fixed pages; a growing region repeats in every token page."""

    page: int
    offset: int
    rows: int
    width: int
    type: Type

    def pages(self, table: Tensor, starts: Tensor, owners: Tensor) -> Pages:
        return Pages(table, starts, owners, self.offset, self.rows, self.width, self.type)


class StateMap:
    def __init__(self, layout: DeepseekLayout, packed: bool) -> None:
        if not packed:
            window_type = entry_type = key_type = Type.F32
        elif layout.is_v41:
            window_type, entry_type, key_type = Type.E4M3_32, Type.E2M1_16, Type.E2M1_32
        else:
            window_type = entry_type = (
                Type.E4M3_TAIL if layout.rope_size == _V4_PACKED_ROPE_SIZE else Type.BF16
            )
            key_type = Type.E2M1_32

        # What a compressor keeps for the group that is not yet complete: values and gates, side by side.
        streams = {("entries", layer): (layout.head_size, entry_type) for layer in layout.kv_sources}
        streams |= {
            ("keys", layer): (layout.index_head_size, key_type)
            for layer in layout.kv_sources
            if layer in layout.index_sources
        }
        recent = {
            ("window", layer): (max(layout.window - 1, 1), layout.head_size, window_type)
            for layer in range(layout.layers)
        }
        for (name, layer), (width, _) in streams.items():
            ratio = layout.ratios[layer]
            groups = 2 if not layout.is_v41 and ratio == V4_INDEXED_RATIO else 1
            if ratio > 1 and (name == "entries" or not layout.is_v41):
                recent[name, layer] = (groups * ratio - 1, groups * 2 * width, Type.F32)

        # A page is large enough that the fixed parts fit into a few without much waste.
        least_bytes = max(_bytes(*shape) for shape in recent.values())
        least_bytes = max(least_bytes, sum(_bytes(*shape) for shape in recent.values()) // 6)
        page_tokens, page_bytes = _LEAST_PAGE_TOKENS // 2, 0
        while page_bytes < least_bytes or not page_bytes:
            page_tokens, page_bytes = 2 * page_tokens, 0
            self.growing: dict[tuple[str, int], Region] = {}
            for (name, layer), (width, type) in streams.items():
                rows = page_tokens // layout.ratios[layer]
                self.growing[name, layer] = Region(0, page_bytes, rows, width, type)
                page_bytes += _bytes(rows, width, type)
            if not streams:
                page_tokens, page_bytes = layout.context_length, max(least_bytes, 64)

        self.recent: dict[tuple[str, int], Region] = {}
        filled: list[int] = []
        for key, shape in sorted(recent.items(), key=lambda item: -_bytes(*item[1])):
            page = next(
                (i for i, used in enumerate(filled) if used + _bytes(*shape) <= page_bytes), len(filled)
            )
            filled += [0] * (page == len(filled))
            self.recent[key] = Region(page, filled[page], *shape)
            filled[page] += _bytes(*shape)
        self.shape = StateShape(page_bytes, page_tokens, len(filled))


def _bytes(rows: int, width: int, type: Type) -> int:
    return -(-rows * row_bytes(type, width) // 64) * 64
