"""No two parts of a sequence's state overlap, and little lies unused between them."""

import numpy as np
import pytest

from haloq.native import Type, row_bytes
from haloq.worker.files.gguf import open_gguf
from haloq.worker.layers.state_map import Borrowed, Entries, Matrices, Paging, Ring, StateMap
from haloq.worker.memory.needs import StateShape
from haloq.worker.models.families import needs_of, read_layout
from support.models import real_header


@pytest.mark.parametrize("seed", range(30))
def test_every_row_has_a_place_of_its_own(seed):
    random = np.random.default_rng(seed)

    def some_state():
        rows, width = (int(size) for size in random.integers(1, 40, 2))
        return [
            Entries(width, Type.BF16, rows % 5 + 1),
            Ring(rows, width),
            Matrices(rows, 50 + width % 2 * 270),
        ]

    declared = [
        {str(kind): some_state()[kind] for kind in random.integers(3, size=3)} for _ in range(seed % 6 + 1)
    ]
    state = StateMap(declared, 1000)
    uses = np.zeros(
        (state.shape.fixed_pages + 1, state.shape.page_bytes), int
    )  # the last page is a growing one
    for own, regions in zip(declared, state.regions, strict=True):
        for name, held in own.items():
            region, size = regions[name], row_bytes(regions[name].type, held.width)
            rows = state.shape.page_tokens / held.ratio if isinstance(held, Entries) else held.rows
            assert region.offset % 64 == rows % 1 == 0
            for entry in range(region.first, region.first + int(rows)):
                page, slot = divmod(entry, region.page_entries)
                uses[(region.fixed_pages or [-1])[page], region.offset + slot * size + np.arange(size)] += 1
    assert uses.max() == 1


@pytest.mark.parametrize(
    ("architecture", "matrices", "token_bytes"),
    [
        ("qwen3moe", 0, 48 * 2 * 4 * 128 * 2),
        ("qwen35", 24 * 32, 8 * 2 * 4 * 256 * 2),
        ("qwen35moe", 30 * 32, 10 * 2 * 2 * 256 * 2),
        ("qwen4exp", 36 * 48, 12 * (2 * 2 * 256 * 2 + 128)),
        ("glm5-next", 34 * 64, 11 * (512 * 2 + 128)),
    ],
)
def test_state_at_the_real_size_is_little_more_than_the_models_own(architecture, matrices, token_bytes):
    shape = needs_of(read_layout(open_gguf(real_header(architecture), header_only=True)), exact=False).state
    assert shape.page_bytes == shape.page_tokens * token_bytes
    assert matrices * 128 * 128 * 4 <= shape.fixed_pages * shape.page_bytes <= 1.4 * matrices * 128 * 128 * 4


def test_small_entries_get_longer_pages_and_a_borrower_reads_the_last_writers():
    own = {"entries": Entries(16, Type.BF16, 2), "window": Ring(100, 32, Type.BF16)}
    borrowing = own | {"entries": Borrowed()}
    state = StateMap([own, borrowing, own, borrowing], 1000, Paging(least_tokens=128, ring_pages=2))
    assert state.shape == StateShape(page_bytes=2 * 256 * 32, page_tokens=512, fixed_pages=2)
    assert [regions["entries"].offset for regions in state.regions] == [0, 0, 8192, 8192]
    assert len({regions["window"] for regions in state.regions}) == 4
