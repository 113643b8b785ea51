"""DeepSeek V4.1 Flash and V4 Flash over one whole sequence, with no cache, tiles or pruning."""

import numpy as np

from haloq.native import Type
from haloq.worker.files.random_blocks import decode_engram_rows
from haloq.worker.files.values import decode
from support.reference import maths
from support.reference.base import Reference


class DeepseekReference(Reference):
    def __init__(self, layout, tokens, rounding=False, start=0):
        """With a `start`, a multiple of 128, all that the positions before it have left behind is zeros."""
        super().__init__(layout)
        self.tokens, self.start, self.positions = tokens, start, np.arange(start, len(tokens))
        self.window_type = self.entry_type = self.key_type = self.output_type = Type.F32
        if rounding:
            v41 = Type.E4M3_32, Type.E2M1_16
            self.window_type, self.entry_type = v41 if layout.is_v41 else (Type.E4M3_TAIL,) * 2
            self.key_type = Type.E2M1_32
            self.output_type = Type.E4M3_32 if layout.is_1017 else Type.F32

    def logits(self):
        layout = self.layout
        streams = self.weight("token_embd")[self.tokens[self.start :], None].repeat(4, axis=1)
        read = np.tile([1.0, 0, 0, 0], (len(streams), 1))
        for self.layer in range(layout.layers):
            if layout.engram and self.layer in layout.engram.tables:
                streams = self.engram(streams)
            for step, function in (("attn", self.attention), ("ffn", self.experts)):
                own_read, write, mix = self.stream_weights(f"hc_{step}", streams)
                x = ((read if layout.is_v41 else own_read)[..., None] * streams).sum(1)
                streams = maths.write_streams(streams, function(self.normed(f"{step}_norm", x)), write, mix)
                read = own_read
        if not layout.is_v41:
            (read,) = self.stream_weights("output_hc", streams)
        return self.times("output", self.normed("output_norm", (read[..., None] * streams).sum(1)))

    def stream_weights(self, name, streams):
        layout = self.layout
        z = self.times(f"{name}_fn", maths.norm(streams.reshape(len(streams), -1), layout.norm_epsilon))
        base, scale = self.weight(f"{name}_base"), self.weight(f"{name}_scale")
        return maths.stream_weights(z, base, scale, layout.sinkhorn_rounds, layout.stream_epsilon)

    def rotated(self, x, positions, width):
        layout, size = self.layout, self.layout.rope_size
        pairs = np.arange(size // 2)
        omega = layout.rope_base ** (-2 * pairs / size)
        if layout.ratios[self.layer]:
            base, turns = (
                layout.compressed_rope_base,
                np.array([layout.yarn_beta_fast, layout.yarn_beta_slow]),
            )
            fast, slow = (
                size * np.log(layout.yarn_original_context / (2 * np.pi * turns)) / (2 * np.log(base))
            )
            low, high = max(np.floor(fast), 0), min(np.ceil(slow), size - 1)
            ramp = ((pairs - low) / max(high - low, 0.001)).clip(0, 1)
            omega = base ** (-2 * pairs / size) * (1 - ramp + ramp / layout.yarn_factor)
        angles = np.outer(positions.astype(np.float32), omega.astype(np.float32)).astype(float)
        return maths.rotate(x.reshape(len(x), -1, width), angles, width - size)

    def attention(self, x):
        layout, size, ratio = self.layout, self.layout.head_size, self.layout.ratios[self.layer]
        latent = self.normed("attn_q_a_norm", self.times("attn_q_a", x))
        queries = self.times("attn_q_b", latent).reshape(len(x), -1, size)
        queries = queries if layout.is_v41 else maths.norm(queries, layout.norm_epsilon)
        window = self.rotated(self.normed("attn_kv_a_norm", self.times("attn_kv", x)), self.positions, size)
        before = min(self.start, layout.window)
        window = np.vstack([np.zeros((before, size)), maths.rounded(window[:, 0], self.window_type)])
        if self.layer in layout.kv_sources:
            self.write_entries(x, ratio)
        if self.layer in layout.index_sources:
            self.select(x, latent, ratio)
        heads, sinks = [], self.weight("attn_sinks")
        for row, query in enumerate(self.rotated(queries, self.positions, size)):
            seen = window[: before + row + 1][-layout.window :]
            if ratio:
                visible = self.entries[: (self.positions[row] + 1) // ratio]
                chosen = self.selected[row][self.selected[row] >= 0] if ratio != 128 else slice(None)
                seen = np.vstack([seen, visible[chosen]])
            heads.append(maths.attend_with_sinks(query, seen, sinks))
        heads = self.rotated(np.array(heads), -self.positions, size).reshape(len(x), -1)
        groups = maths.rounded(heads, self.output_type).reshape(len(x), layout.output_groups, -1)
        by_group = self.weight("attn_output_a").reshape(layout.output_groups, layout.output_rank, -1)
        joined = np.hstack([groups[:, group] @ matrix.T for group, matrix in enumerate(by_group)])
        return self.times("attn_output_b", joined)

    def write_entries(self, x, ratio):
        layout, pooled = self.layout, self.compressed("attn_compressor", x, ratio)
        firsts, earlier = self.positions[::ratio][: len(pooled)], ((self.start // ratio, 0), (0, 0))
        entries = maths.rounded(self.rotated(pooled, firsts, layout.head_size)[:, 0], self.entry_type)
        self.entries = np.pad(entries, earlier)
        if layout.is_v41:
            self.keys = self.index_rows(
                self.normed("indexer.k_norm", self.times("indexer.attn_k", pooled)), firsts
            )
        elif ratio == 4:
            self.keys = self.index_rows(self.compressed("indexer_compressor", x, ratio), firsts)

    def compressed(self, name, x, ratio):
        groups = x[: len(x) // ratio * ratio].reshape(-1, ratio, x.shape[1])
        values = self.times(f"{name}_kv", groups)
        gates = self.times(f"{name}_gate", groups) if ratio > 1 else np.zeros_like(values)
        if not self.layout.is_v41:
            gates += self.weight(f"{name}_ape")
        if ratio == 4:
            values, gates = _overlapped(values, 0), _overlapped(gates, 0 if self.start else -np.inf)
        return self.normed(f"{name}_norm", (values * maths.softmax(gates, 1)).sum(1))

    def index_rows(self, x, positions):
        size = self.layout.index_head_size
        rows = self.rotated(x, positions, size)
        if not self.layout.is_v41:
            rows = (
                rows @ [[(-1) ** (i & j).bit_count() for i in range(size)] for j in range(size)] / size**0.5
            )
        return maths.rounded(rows, self.key_type)

    def select(self, x, latent, ratio):
        layout, size = self.layout, self.layout.candidate_block_size
        queries = self.index_rows(self.times("indexer.attn_q_b", latent), self.positions)
        scores = [
            np.r_[
                np.zeros(self.start // ratio),
                weights @ np.maximum(query @ self.keys[: (row + 1) // ratio, 0].T, 0),
            ]
            for row, (query, weights) in enumerate(zip(queries, self.times("indexer.proj", x), strict=True))
        ]
        if self.layer == layout.candidate_layer:
            self.blocks = [maths.best_blocks(each, size, layout.candidate_blocks) for each in scores]
        elif layout.is_v41 and self.layer > layout.candidate_layer:
            scores = [
                maths.inside_blocks(each, size, own) for each, own in zip(scores, self.blocks, strict=True)
            ]
        self.selected = np.array([maths.best(each, layout.index_top_k) for each in scores])
        self.choices["entries", self.layer] = self.selected

    def experts(self, x):
        layout, limit = self.layout, self.layout.swiglu_limits[self.layer]
        scores = np.sqrt(np.logaddexp(0, self.times("ffn_gate_inp", x)))
        if self.layer < layout.hash_layers:
            table = self.stored(f"blk.{self.layer}.ffn_gate_tid2eid", layout.vocabulary).view(np.int32)
            ids = np.sort(table[self.tokens[self.start :]])
        else:
            ids = np.array(
                [maths.best(row, layout.experts_used) for row in scores + self.weight("exp_probs_b.bias")]
            )
        shared = maths.swiglu(self.times("ffn_gate_shexp", x), self.times("ffn_up_shexp", x), limit)
        return self.times("ffn_down_shexp", shared) + layout.routed_scale * self.routed(x, ids, scores, limit)

    def engram_rows(self, table):
        engram, rows = self.layout.engram, []
        for t in self.positions.tolist():
            hashes = [0]
            for k, multiplier in enumerate(table.multipliers):
                folded = engram.token_map[self.tokens[t - k]] if t >= k else engram.pad_id
                hashes.append(hashes[-1] ^ folded * multiplier)
            rows.append([hashes[2 + j // engram.hash_heads] % prime for j, prime in enumerate(table.primes)])
        return np.array(rows) + table.first_rows

    def engram(self, streams):
        engram, table = self.layout.engram, self.layout.engram.tables[self.layer]
        tensor = self.layout.tensors[table.rows]
        data = self.stored(table.rows, tensor.shape[1])[self.engram_rows(table).reshape(-1)]
        rows = decode_engram_rows(data) if engram.packed else decode(data.tobytes(), tensor.type)
        memory = self.times("engram_kv", rows.reshape(len(streams), -1)).reshape(len(streams), 5, -1)
        weights = np.prod([self.weight(name) for name in table.gate_factors], axis=0)
        return maths.engram_gate(streams, memory, weights, self.layout.norm_epsilon)


def _overlapped(groups, before_the_first):
    """The first halves of the group before, and the second halves of the group itself."""
    first, second = np.split(groups, 2, axis=2)
    return np.hstack([np.vstack([np.full_like(first[:1], before_the_first), first[:-1]]), second])
