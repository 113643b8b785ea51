"""A pass takes its temporaries from a planned block, and fails if the dry run measured too little."""

import pytest

from haloq.worker.layers.batch import Chunk
from haloq.worker.memory.pages import State
from support.engines import engine_for, random_tokens
from support.variants import VARIANTS, WIRED_VARIANTS, variant

_SLIM = {
    "width": 32,
    "feed_forward_width": 32,
    "weight_type": "Q8_0",
    "vocabulary": 300,
    "tensor_types": None,
}
_SLIM_DEEPSEEK = _SLIM | {
    "heads": 1,
    "output_groups": 1,
    "output_rank": 32,
    "query_rank": 32,
    "index_heads": 1,
}
# In each, one temporary outweighs the rest.
_LOPSIDED = [
    ("llama", _SLIM | {"feed_forward_width": 2048}),
    ("granite", _SLIM | {"heads": 16, "key_value_heads": 16, "layers": 1}),
    ("granite", _SLIM | {"expert_count": 300, "experts_used": 24, "layers": 2}),
    ("qwen35", _SLIM | {"layers": 2, "delta_heads": 16}),
    ("qwen4exp", _SLIM | {"layers": 3, "streams": 24, "expert_count": 3}),
    ("glm5-next", _SLIM | {"layers": 2, "index_top_k": 1500, "expert_count": 3}),
    ("v4.1", _SLIM_DEEPSEEK | {"head_size": 512, "window": 128}),
    ("v4.1", _SLIM_DEEPSEEK | {"index_heads": 48, "head_size": 64}),
    ("v4.1", _SLIM_DEEPSEEK | {"index_top_k": 1500, "candidate_blocks": 1500, "candidate_block_size": 1}),
    ("v4.1", _SLIM_DEEPSEEK | {"engram_hash_heads": 8, "head_size": 64}),
    ("v4.1", _SLIM_DEEPSEEK | {"width": 1024, "head_size": 64, "engram_layers": ()}),
    ("v4", _SLIM_DEEPSEEK | {"head_size": 512, "ratios": (4, 128)}),
    ("v4", _SLIM_DEEPSEEK | {"head_size": 64, "index_head_size": 512, "ratios": (4, 4)}),
    (
        "v4",
        _SLIM_DEEPSEEK | {"feed_forward_width": 2048, "head_size": 64, "expert_count": 3, "ratios": (0, 4)},
    ),
]


def run_pass(engine, lengths, every_logit, cancel_at=None):
    """Each chunk ends the context. All share one page of zeros, so their results mean nothing."""
    model, context = engine.model, engine.info.context
    shape, tokens, reports = model.state_shape, random_tokens(0, context, model.layout.vocabulary), []
    for page in range(shape.fixed_pages + 1):
        model.backend.zero(model.pages.tensor(page))
    chunks = []
    for length in lengths:
        state = State(list(range(1, shape.fixed_pages + 1)), [0] * -(-context // shape.page_tokens))
        first = context - (length if every_logit else 1)
        chunks.append(Chunk(state, tokens, context - length, context, first, first))

    def on_progress(_):
        reports.append(None)
        chunks[0].cancelled |= len(reports) == cancel_at

    rows = sum(block.rows for _, block in model.forward(chunks, max(lengths) > 1, on_progress))
    assert rows == sum(each.stop - each.first_logit for each in chunks if not each.cancelled)


@pytest.mark.parametrize("packed_state", [True, False], ids=["packed", "unpacked"])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in VARIANTS if "dialect" not in name),
        *_LOPSIDED,
        *((name, {}) for name in WIRED_VARIANTS if "odd" in name),
    ],
)
def test_the_planned_scratch_holds_the_extreme_passes(name, changes, packed_state):
    model, settings = variant(name, **changes), {"packed_state": packed_state, "context": 1600}
    with engine_for(model, sweep_tokens=530, max_sequences=2, **settings) as engine:
        run_pass(engine, [3, 527], every_logit=packed_state, cancel_at=2)
    with engine_for(model, sweep_tokens=16, max_sequences=70, **settings) as engine:
        run_pass(engine, [1] * 70, every_logit=True)


@pytest.mark.parametrize("name", ["granite", "v4.1", "v4"])
def test_the_planned_scratch_holds_many_sequences_and_tiles(name):
    model = variant(
        name, **(_SLIM | {"heads": 1, "key_value_heads": 1} if name == "granite" else _SLIM_DEEPSEEK)
    )
    with engine_for(model, sweep_tokens=4096, max_sequences=600, context=8192) as engine:
        run_pass(engine, [2] * 599 + [2898], every_logit=False, cancel_at=9)
