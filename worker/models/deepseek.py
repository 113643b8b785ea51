"""DeepSeek V4.1 Flash and V4 Flash: compressed attention and experts, between four Sinkhorn streams.

In V4.1 a few layers write the global entries and make the selections for all the others, and Engram adds
n-grams. In V4 each layer has entries of its own, and the first take their experts from a table.
"""

from haloq.native import Candidates, Scoring, Type
from haloq.worker.files.layouts import DeepseekLayout
from haloq.worker.files.layouts.deepseek import STREAMS, V4_INDEXED_RATIO
from haloq.worker.layers.compressed_attention import CompressedAttention, EntryIndexer
from haloq.worker.layers.compressors import BiasedCompressor, Compressor, JointCompressor, Rows
from haloq.worker.layers.feed_forward import ExpertsByToken, JoinedExperts, SharedExpert
from haloq.worker.layers.ngram_tables import FoldedTable
from haloq.worker.layers.ngrams import Engram
from haloq.worker.layers.pruning import Suffix
from haloq.worker.layers.residuals import LaggingStreams, SinkhornStreams, StreamReader, WeighingReader
from haloq.worker.layers.rotary import Rotary, Yarn
from haloq.worker.layers.stack import Stack
from haloq.worker.layers.state_map import Paging
from haloq.worker.layers.wiring import Block, CandidateBlocks, Wiring

_V4_PACKED_ROPE_SIZE = 64
_PAGING = Paging(128, 6, ("window", "entries", "keys", "entries group", "keys group"))


class Deepseek(Stack[DeepseekLayout]):
    """Its layout is with the files, since it has two dialects."""

    @staticmethod
    def wire(layout: DeepseekLayout) -> Wiring:
        width, sinkhorn = layout.width, (layout.sinkhorn_rounds, layout.stream_epsilon)
        streams = LaggingStreams if layout.is_v41 else SinkhornStreams
        first, second = (streams(width, name, *sinkhorn) for name in ("attn", "ffn"))
        rotaries, engrams = [rotary_of(layout, each) for each in (False, True)], _engrams(layout)
        blocks = (
            Block(
                first, _attention(layout, n, rotaries[ratio > 0]), second, _experts(layout, n), engrams.get(n)
            )
            for n, ratio in enumerate(layout.ratios)
        )
        candidates, last_source = None, layout.layers
        if layout.candidate_layer is not None:
            last_source = layout.candidate_layer
            span = layout.candidate_blocks * layout.candidate_block_size
            candidates = CandidateBlocks(layout.candidate_blocks, (span + 1) * layout.ratios[last_source])
        return Wiring(
            tuple(blocks),
            StreamReader("output_norm") if layout.is_v41 else WeighingReader("output_norm", *sinkhorn),
            STREAMS,
            selection_width=layout.index_top_k,
            candidates=candidates,
            carries_shares=True,
            pruning=Suffix(last_source, layout.window),
            paging=_PAGING,
            keeps_inputs=False,
        )


def rotary_of(layout: DeepseekLayout, compressed: bool) -> Rotary:
    """Layers with global entries use YaRN at every context length, with no correction of the amplitude."""
    if not compressed:
        return Rotary(layout.rope_size, layout.rope_base)
    yarn = Yarn(layout.yarn_original_context, layout.yarn_beta_fast, layout.yarn_beta_slow)
    return Rotary(layout.rope_size, layout.compressed_rope_base, layout.yarn_factor, yarn)


def _attention(layout: DeepseekLayout, layer: int, rotary: Rotary) -> CompressedAttention:
    v41, ratio, indexed = layout.is_v41, layout.ratios[layer], layer in layout.index_sources
    v4_type = Type.E4M3_TAIL if layout.rope_size == _V4_PACKED_ROPE_SIZE else Type.BF16
    entries = Rows(layout.head_size, Type.E2M1_16 if v41 else v4_type)
    keys = Rows(layout.index_head_size, Type.E2M1_32)
    compressor: Compressor = JointCompressor(ratio, rotary, entries, keys)
    if not v41:
        compressor = BiasedCompressor(
            ratio, rotary, entries, keys if indexed else None, ratio == V4_INDEXED_RATIO
        )
    candidates = Candidates.NONE
    if layout.candidate_layer is not None and layer >= layout.candidate_layer:
        candidates = Candidates.CHOOSE if layer == layout.candidate_layer else Candidates.RESTRICT
    indexer = EntryIndexer(keys, ratio, not v41, candidates, layout.candidate_block_size)
    return CompressedAttention(
        recent=Rows(layout.head_size, Type.E4M3_32 if v41 else v4_type),
        window=layout.window,
        rotary=rotary,
        ratio=ratio,
        compressor=compressor if layer in layout.kv_sources else None,
        indexer=indexer if indexed else None,
        sparse=v41 or indexed,
        normed=not v41,
        rounded=layout.is_1017,
    )


def _experts(layout: DeepseekLayout, layer: int) -> JoinedExperts:
    limit, table = layout.swiglu_limits[layer], layout.tensors.get(f"blk.{layer}.ffn_gate_tid2eid")
    return JoinedExperts(
        width=layout.width,
        hidden_width=layout.feed_forward_width,
        count=layout.expert_count,
        used=layout.experts_used,
        scoring=Scoring.SQRT_SOFTPLUS,
        factor=layout.routed_scale,
        biased=not table,
        limit=limit,
        shared=SharedExpert(layout.width, layout.feed_forward_width, limit),
        by_token=ExpertsByToken(table, layout.expert_count) if table else None,
    )


def _engrams(layout: DeepseekLayout) -> dict[int, Engram]:
    if not (engram := layout.engram):
        return {}
    return {
        layer: Engram(
            table=FoldedTable(
                name=table.rows,
                rows=engram.row_counts()[table.rows],
                row_width=engram.row_values,
                multipliers=table.multipliers,
                head_starts=table.first_rows,
                head_rows=table.primes,
                boundary=engram.pad_id,
                packed_type=Type.E4M3_32 if engram.packed else None,
                token_map=engram.token_map,
            ),
            factors=tuple(name.removeprefix(f"blk.{layer}.") for name in table.gate_factors),
        )
        for layer, table in engram.tables.items()
    }
