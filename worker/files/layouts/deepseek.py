"""The sizes and tensors of DeepSeek V4.1 Flash (`deepseek41`) and V4 Flash (`deepseek4`)."""

from collections.abc import Iterator
from dataclasses import dataclass

from haloq.worker.files.layouts.base import Role, RotaryLayout, TensorSpec
from haloq.worker.files.layouts.engram import PACKED_ROW_BYTES, Engram

STREAMS = 4
MOST_SINKHORN_ROUNDS = 1000  # the models use 20, and no tensor's shape bounds it
# A V4 layer of this ratio pools overlapping groups and has an indexer.
V4_INDEXED_RATIO = 4

_Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class DeepseekLayout(RotaryLayout):
    """Rotation turns adjacent pairs at the end of a head."""

    query_rank: int
    output_rank: int
    output_groups: int
    window: int
    ratios: tuple[int, ...]  # positions to a global entry in each layer; 0: the window only
    index_heads: int
    index_head_size: int
    index_top_k: int
    # The layers that write global entries, and those that run an indexer. In V4 no layer borrows.
    kv_sources: tuple[int, ...]
    index_sources: tuple[int, ...]
    streams: int
    sinkhorn_rounds: int
    stream_epsilon: float
    compressed_rope_base: float  # with YaRN, for the layers whose ratio is above 0
    yarn_factor: float
    yarn_beta_fast: float
    yarn_beta_slow: float
    yarn_original_context: float
    swiglu_limits: tuple[float, ...]  # for each layer
    routed_scale: float
    # V4.1 only
    candidate_layer: int | None = None
    candidate_blocks: int = 0
    candidate_block_size: int = 0
    engram: Engram | None = None
    is_1017: bool = False  # this checkpoint was trained with the attention's output rounded to E4M3
    # V4 only: the first layers take their experts from a table, by token id
    hash_layers: int = 0

    @property
    def is_v41(self) -> bool:
        return self.architecture == "deepseek41"

    def kv_source(self, layer: int) -> int:
        """Whose global entries a layer with a ratio above 0 reads."""
        return max(source for source in self.kv_sources if source <= layer)

    def tensor_specs(self) -> Iterator[TensorSpec]:
        yield TensorSpec("token_embd", (self.width, self.vocabulary))
        yield TensorSpec("output_norm", (self.width,))
        yield TensorSpec("output", (self.width, self.vocabulary))
        if not self.is_v41:
            yield TensorSpec("output_hc_fn", (self.streams * self.width, self.streams))
            yield TensorSpec("output_hc_base", (self.streams,))
            yield TensorSpec("output_hc_scale", (1,))
        for layer in range(self.layers):
            shapes = self._step_shapes() | self._attention_shapes() | self._global_shapes(layer)
            yield from (TensorSpec(f"blk.{layer}.{name}", shape) for name, shape in shapes.items())
            yield from self._feed_forward_specs(layer)
            if self.engram and layer in self.engram.tables:
                for name in self.engram.tables[layer].gate_factors:
                    yield TensorSpec(name, (self.width, self.streams))
                inputs = self.engram.columns * self.engram.row_values
                yield TensorSpec(f"blk.{layer}.engram_kv", (inputs, (self.streams + 1) * self.width))
        if self.engram:
            for name, rows in self.engram.row_counts().items():
                if self.engram.packed:
                    yield TensorSpec(name, (PACKED_ROW_BYTES, rows), Role.ON_DISK, only_type="I8")
                else:
                    yield TensorSpec(name, (self.engram.row_values, rows), Role.ON_DISK)

    def _step_shapes(self) -> _Shapes:
        coefficients = self.streams * (self.streams + 2)
        shapes: _Shapes = {}
        for step in ("attn", "ffn"):
            shapes[f"hc_{step}_fn"] = (self.streams * self.width, coefficients)
            shapes[f"hc_{step}_base"] = (coefficients,)
            shapes[f"hc_{step}_scale"] = (3,)
            shapes[f"{step}_norm"] = (self.width,)
        return shapes

    def _attention_shapes(self) -> _Shapes:
        queries, outputs = self.heads * self.head_size, self.output_groups * self.output_rank
        return {
            "attn_sinks": (self.heads,),
            "attn_q_a": (self.width, self.query_rank),
            "attn_q_b": (self.query_rank, queries),
            "attn_q_a_norm": (self.query_rank,),
            "attn_kv": (self.width, self.head_size),
            "attn_kv_a_norm": (self.head_size,),
            "attn_output_a": (queries // self.output_groups, outputs),
            "attn_output_b": (outputs, self.width),
        }

    def _global_shapes(self, layer: int) -> _Shapes:
        shapes: _Shapes = {}
        ratio = self.ratios[layer]
        if layer in self.kv_sources and self.is_v41:
            shapes["attn_compressor_kv"] = (self.width, self.head_size)
            shapes["attn_compressor_norm"] = (self.head_size,)
            shapes["indexer.attn_k"] = (self.head_size, self.index_head_size)
            shapes["indexer.k_norm"] = (self.index_head_size,)
            if ratio > 1:
                shapes["attn_compressor_gate"] = (self.width, self.head_size)
        elif layer in self.kv_sources:
            shapes |= self._v4_compressor_shapes("attn_compressor", self.head_size, ratio)
            if layer in self.index_sources:
                shapes |= self._v4_compressor_shapes("indexer_compressor", self.index_head_size, ratio)
        if layer in self.index_sources:
            shapes["indexer.attn_q_b"] = (self.query_rank, self.index_heads * self.index_head_size)
            shapes["indexer.proj"] = (self.width, self.index_heads)
        return shapes

    def _v4_compressor_shapes(self, name: str, size: int, ratio: int) -> _Shapes:
        pooled = 2 * size if ratio == V4_INDEXED_RATIO else size
        return {
            f"{name}_kv": (self.width, pooled),
            f"{name}_gate": (self.width, pooled),
            f"{name}_ape": (pooled, ratio),
            f"{name}_norm": (size,),
        }

    def _feed_forward_specs(self, layer: int) -> Iterator[TensorSpec]:
        block, hashed = f"blk.{layer}", layer < self.hash_layers
        yield TensorSpec(f"{block}.ffn_gate_inp", (self.width, self.expert_count))
        yield TensorSpec(
            f"{block}.exp_probs_b.bias", (self.expert_count,), Role.UNUSED if hashed else Role.DENSE
        )
        yield TensorSpec(f"{block}.exp_probs_b_vl.bias", (self.expert_count,), optional=True)
        if hashed:
            yield TensorSpec(
                f"{block}.ffn_gate_tid2eid", (self.experts_used, self.vocabulary), only_type="I32"
            )
        for routed in self.expert_specs(layer):
            yield TensorSpec(routed.name.replace("_exps", "_shexp"), routed.shape[:2])
            yield routed

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.streams != STREAMS:
            yield f"haloq implements {STREAMS} hyper-connection streams, not {self.streams}"
        if self.sinkhorn_rounds > MOST_SINKHORN_ROUNDS:
            yield f"{self.sinkhorn_rounds} Sinkhorn iterations are above the limit of {MOST_SINKHORN_ROUNDS}"
        multiples = {
            "width": (self.width, 32),
            "expert width": (self.feed_forward_width, 32),
            "head size": (self.head_size, 64),
            "index head size": (self.index_head_size, 64),
            "query rank": (self.query_rank, 32),
            "output rank of all groups": (self.output_groups * self.output_rank, 32),
            "number of heads": (self.heads, self.output_groups),
        }
        for name, (size, unit) in multiples.items():
            if size % unit:
                yield f"the {name} is {size}, which is not a multiple of {unit}"
        if self.rope_size > self.index_head_size:
            yield f"the rotary size {self.rope_size} is above the index head size {self.index_head_size}"
        if self.compressed_rope_base <= 1:
            yield f"the rotary base of the compressed layers must be above 1, not {self.compressed_rope_base}"
        if len(self.swiglu_limits) != self.layers or min(self.swiglu_limits) <= 0:
            yield f"each of the {self.layers} layers needs a SwiGLU limit above 0"
        if len(self.ratios) != self.layers:
            yield f"compress_ratios has {len(self.ratios)} entries for {self.layers} layers"
        elif self.is_v41:
            yield from self._sharing_faults()
        else:
            yield from self._v4_faults()
        if self.engram:
            yield from self.engram.faults(self.vocabulary)

    def _v4_faults(self) -> Iterator[str]:
        if unknown := set(self.ratios) - {0, V4_INDEXED_RATIO, 128}:
            yield f"compress_ratios holds {min(unknown)}, but V4 layers have the ratio 0, 4 or 128"
        if self.hash_layers > self.layers:
            yield f"hash_layer_count is {self.hash_layers}, but there are {self.layers} layers"
        if self.index_head_size.bit_count() != 1:
            yield f"the index head size {self.index_head_size} is not a power of two"

    def _sharing_faults(self) -> Iterator[str]:
        if max(self.ratios) > 2:
            yield f"compress_ratios holds {max(self.ratios)}, but V4.1 layers have the ratio 0, 1 or 2"
        for name, sources in (("KV source", self.kv_sources), ("index source", self.index_sources)):
            if not sources or list(sources) != sorted(set(sources)) or sources[-1] >= self.layers:
                yield f"the {name} layers {list(sources[:64])} must ascend and be below {self.layers}"
                return
            ratio_of_source = 0
            for layer, ratio in enumerate(self.ratios):
                if layer in sources:
                    ratio_of_source = ratio
                    if not ratio:
                        yield f"layer {layer} is listed as a {name}, but its entry in compress_ratios is 0"
                if ratio not in (0, ratio_of_source):
                    yield f"layer {layer} has the ratio {ratio}, unlike the last {name} before it"
        if unindexed := set(self.kv_sources) - set(self.index_sources):
            yield f"layer {min(unindexed)} is a KV source but not an index source"
        if self.candidate_layer != self.kv_sources[-1]:
            yield f"the candidate source layer {self.candidate_layer} is not the last KV source"
        if (self.candidate_blocks - 1) * self.candidate_block_size + 1 < self.index_top_k:
            yield (
                f"{self.candidate_blocks} candidate blocks of {self.candidate_block_size} "
                f"cannot always hold the {self.index_top_k} selected entries"
            )
        if self.engram and max(self.engram.tables) > self.kv_sources[-1]:
            yield f"the Engram layer {max(self.engram.tables)} comes after the last KV source"
