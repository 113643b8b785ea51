"""The memory that a DeepSeek pass takes."""

from haloq.native import row_bytes
from haloq.worker.files.layouts import DeepseekLayout
from haloq.worker.files.layouts.deepseek import STREAMS
from haloq.worker.layers.batch import TILE_ROWS
from haloq.worker.layers.mixture import mixture_scratch_bytes
from haloq.worker.memory.needs import StateShape
from haloq.worker.models.deepseek.state import StateMap

STEP_WEIGHTS = STREAMS * (STREAMS + 2)


def shape_of_state(layout: DeepseekLayout, packed: bool) -> StateShape:
    return StateMap(layout, packed).shape


def scratch_bytes(layout: DeepseekLayout, packed: bool, tokens: int, sequences: int, context: int) -> int:
    width, tile_rows = layout.width, min(tokens, TILE_ROWS)
    in_pass = (STREAMS + 2) * width + STEP_WEIGHTS + layout.index_top_k + 2 * layout.experts_used
    if context > layout.candidate_blocks * layout.candidate_block_size:
        in_pass += layout.candidate_blocks

    # The parts of a layer take turns, so the largest counts.
    memory = 16 * layout.head_size + 18 * layout.index_head_size + 2 * layout.rope_size + 64
    indexer = 3 * layout.index_heads * layout.index_head_size + layout.index_heads
    heads = 2 * layout.heads * layout.head_size + layout.output_groups * layout.output_rank
    in_tile = max(
        memory + layout.query_rank + max(indexer, heads),
        memory + (STREAMS + 1) * width + STEP_WEIGHTS,
        2 * layout.feed_forward_width + layout.expert_count,
        (STREAMS + 1) * width + 2 * layout.engram.columns * layout.engram.row_values if layout.engram else 0,
        (2 * STREAMS + 1) * width,
        layout.index_top_k + layout.candidate_blocks,
    )
    recent = [0] * layout.layers
    for (_, layer), region in StateMap(layout, packed).recent.items():
        recent[layer] += min(sequences, tile_rows) * region.rows * row_bytes(region.type, region.width)

    layer_bytes = max(4 * tile_rows * in_tile + max(recent), mixture_scratch_bytes(layout, tokens))
    return 4 * tokens * in_pass + layer_bytes
