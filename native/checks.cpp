// The types and shapes that each operation takes. Indices inside tensors are the caller's business.
#include <stdexcept>

#include "backend.h"

namespace haloq {
namespace {

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string("the operands break the rule ") + rule);
}
#define REQUIRE(rule) require(rule, #rule)

bool is(const View& x, Type type, i64 rows, i64 width) {
  return x && x.type == type && x.rows == rows && x.width == width;
}
bool floats(const View& x, i64 rows, i64 width) { return is(x, Type::F32, rows, width); }
bool floats(const View& x) { return floats(x, x.rows, x.width); }
bool alike(const View& x, const View& y) { return floats(y) && floats(x, y.rows, y.width); }
bool ints(const View& x, i64 rows, i64 width) { return is(x, Type::I32, rows, width); }
bool is_weight(Type type, i64 width) {
  return (is_float(type) || is_quantised(type)) && width > 0 && width % block_values(type) == 0;
}
bool is_entry(Type type) { return type == Type::F32 || type == Type::BF16 || is_packed(type); }

void check_pages(const Pages& pages, i64 rows) {
  REQUIRE(pages.table && pages.table.type == Type::I64);
  REQUIRE(ints(pages.starts, pages.table.rows + 1, 1) && ints(pages.owners, rows, 1));
  REQUIRE(pages.offset % 64 == 0 && pages.page_entries > 0 && pages.width % block_values(pages.type) == 0);
}

void check_cache(const Pages& cache, i64 rows, i64 head_width) {
  check_pages(cache, rows);
  REQUIRE(cache.page_entries == kKeyTile && (cache.type == Type::F16 || cache.type == Type::F32));
  REQUIRE(head_width > 0 && head_width % 16 == 0 && cache.width > 0 && cache.width % (2 * head_width) == 0);
}

void check_copy(const Copy&) {}

void check_zero(const Zero& op) { REQUIRE(bool(op.out)); }

void check_gather(const Gather& op) {
  REQUIRE(op.table.type >= Type::F32 && floats(op.out, op.out.rows, op.table.width));
  REQUIRE(op.ids ? ints(op.ids, op.out.rows, 1) : op.table.rows == op.out.rows);
}

void check_pack(const Pack& op) { REQUIRE(is_entry(op.out.type) && floats(op.x, op.out.rows, op.out.width)); }

void check_scale(const Scale& op) { REQUIRE(floats(op.x)); }

void check_add(const Add& op) { REQUIRE(floats(op.x) && (alike(op.y, op.x) || floats(op.y, 1, op.x.width))); }

void check_rms_norm(const RmsNorm& op) {
  REQUIRE(alike(op.out, op.x) && (!op.weight || floats(op.weight, 1, op.x.width)));
}

void check_layer_norm(const LayerNorm& op) {
  REQUIRE(alike(op.out, op.x) && floats(op.weight, 1, op.x.width) && alike(op.bias, op.weight));
}

void check_rotate(const Rotate& op) {
  REQUIRE(floats(op.x) && floats(op.angles, op.x.rows, op.angles.width) && op.angles.width % 2 == 0);
  REQUIRE(op.head_width > 0 && op.x.width % op.head_width == 0);
  REQUIRE(op.first >= 0 && op.first + op.angles.width <= op.head_width);
}

void check_swiglu(const Swiglu& op) { REQUIRE(alike(op.out, op.gate) && alike(op.up, op.gate)); }

void check_gelu(const Gelu& op) { REQUIRE(floats(op.x)); }

void check_matmul(const Matmul& op) {
  REQUIRE(is_weight(op.weight.type, op.weight.width));
  const i64 parts = op.x.width / op.weight.width;
  REQUIRE(parts > 0 && op.weight.rows % parts == 0);
  REQUIRE(floats(op.x, op.out.rows, parts * op.weight.width) && floats(op.out, op.x.rows, op.weight.rows));
}

void check_matmuls(const Matmuls& op) {
  for (i32 i = 0; i == 0 || (i < kMostMatmuls && op.weights[i]); ++i) {
    check_matmul({op.outs[i], op.x, op.weights[i]});
    REQUIRE(op.weights[i].width == op.x.width);
  }
}

void check_route(const Route& op) {
  const i64 rows = op.logits.rows, used = op.ids.width;
  REQUIRE(floats(op.logits) && ints(op.ids, rows, used) && floats(op.weights, rows, used));
  REQUIRE(used > 0 && used <= op.logits.width);
  REQUIRE(!op.biases || floats(op.biases, op.biases.rows, op.logits.width));
  REQUIRE(!op.bias_rows || (op.biases && ints(op.bias_rows, rows, 1)));
}

void check_group_pairs(const GroupPairs& op) {
  const i64 tokens = op.ids.rows, used = op.ids.width, experts = op.starts.width - 1;
  REQUIRE(ints(op.ids, tokens, used) && ints(op.places, tokens, used) && ints(op.pairs, tokens * used, 1));
  REQUIRE(used > 0 && experts > 0 && ints(op.starts, 1, experts + 1));
  REQUIRE(!op.tally || ints(op.tally, 2, experts));
}

void check_experts(const Experts& op) {
  REQUIRE(floats(op.x) && floats(op.out, op.out.rows, op.x.width));
  REQUIRE(floats(op.weights, op.x.rows, op.weights.width) && ints(op.pairs, op.x.rows * op.weights.width, 1));
  REQUIRE(is(op.matrices, Type::I64, op.matrices.rows, 3) && ints(op.starts, 1, op.matrices.rows + 1));
  REQUIRE(op.first >= 0 && op.first + op.out.rows <= op.pairs.rows);
  REQUIRE(is_weight(op.gate_type, op.x.width) && is_weight(op.up_type, op.x.width));
  REQUIRE(is_weight(op.down_type, op.hidden_width));
}

void check_add_experts(const AddExperts& op) {
  REQUIRE(floats(op.sum) && floats(op.parts, op.parts.rows, op.sum.width));
  REQUIRE(ints(op.places, op.sum.rows, op.places.width) && op.first >= 0);
}

void check_store_keys(const StoreKeys& op) {
  check_cache(op.cache, op.keys.rows, op.head_width);
  REQUIRE(alike(op.values, op.keys) && 2 * op.keys.width == op.cache.width);
  REQUIRE(ints(op.positions, op.keys.rows, 1));
}

void check_attention(const Attention& op) {
  check_cache(op.cache, op.out.rows, op.head_width);
  REQUIRE(alike(op.out, op.queries) && op.out.width > 0 && 2 * op.out.width % op.cache.width == 0);
  REQUIRE(ints(op.visible, op.out.rows, 1));
}

void check_store_entries(const StoreEntries& op) {
  check_pages(op.entries, op.x.rows);
  REQUIRE(is_entry(op.entries.type) && floats(op.x, op.x.rows, op.entries.width));
  REQUIRE(ints(op.indices, op.x.rows, 1));
}

void check_extend_recent(const ExtendRecent& op) {
  const Pages& recent = op.recent;
  check_pages(recent, op.x.rows);
  REQUIRE(is_entry(recent.type) && floats(op.x, op.x.rows, recent.width) && ints(op.positions, op.x.rows, 1));
  REQUIRE(is(op.joined, recent.type, op.x.rows + recent.page_entries * recent.table.rows, recent.width));
}

void check_pool(const Pool& op) {
  REQUIRE(floats(op.out) && alike(op.gates, op.values) && ints(op.groups, op.out.rows, 2) && op.ratio > 0);
  REQUIRE(op.values.width == op.out.width || op.values.width == 2 * op.out.width);
}

void check_select(const Select& op) {
  const i64 rows = op.selected.rows, heads = op.head_weights.width;
  check_pages(op.keys, rows);
  REQUIRE(op.keys.type == Type::F32 || op.keys.type == Type::E2M1_32);
  REQUIRE(ints(op.selected, rows, op.selected.width) && op.selected.width > 0 && ints(op.visible, rows, 1));
  REQUIRE(floats(op.head_weights, rows, heads) && is(op.queries, op.keys.type, rows * heads, op.keys.width));
  if (op.candidates == Candidates::None) return;
  REQUIRE(ints(op.blocks, rows, op.blocks.width) && op.blocks.width > 0 && op.block_entries > 0);
}

void check_sparse_attention(const SparseAttention& op) {
  const i64 rows = op.out.rows, width = op.window.width;
  REQUIRE(is_entry(op.window.type) && width > 0 && width % 64 == 0 && ints(op.ranges, rows, 2));
  REQUIRE(floats(op.sinks, 1, op.sinks.width) && floats(op.out, rows, op.sinks.width * width));
  REQUIRE(alike(op.queries, op.out));
  REQUIRE(!op.angles || (floats(op.angles, rows, op.angles.width) && op.angles.width % 2 == 0));
  REQUIRE(op.angles.width <= width);
  if (!op.entries.table) return REQUIRE(!op.selected && !op.visible);
  check_pages(op.entries, rows);
  REQUIRE(is_entry(op.entries.type) && op.entries.width == width);
  REQUIRE(op.selected ? ints(op.selected, rows, op.selected.width) && !op.visible
                      : ints(op.visible, rows, 1));
}

void check_stream_weights(const StreamWeights& op) {
  const i64 count = op.out.width, width = op.projection.width;
  REQUIRE(floats(op.out) && (count == kStreamWeights || count == kStreams) && op.rounds > 0);
  REQUIRE(is_weight(op.projection.type, width) && op.projection.rows == count);
  REQUIRE(floats(op.streams, op.out.rows, width) && width % kStreams == 0);
  REQUIRE(floats(op.base, 1, count) && floats(op.scale, 1, count == kStreams ? 1 : 3));
}

void check_read_streams(const ReadStreams& op) {
  REQUIRE(floats(op.out) && floats(op.streams, op.out.rows, kStreams * op.out.width));
  REQUIRE(floats(op.read, op.out.rows, kStreams) && floats(op.weight, 1, op.out.width));
}

void check_write_streams(const WriteStreams& op) {
  REQUIRE(floats(op.y) && floats(op.streams, op.y.rows, kStreams * op.y.width));
  REQUIRE(floats(op.weights, op.y.rows, kStreamWeights));
}

void check_sample(const Sample& op) {
  const i64 rows = op.logits.rows, width = op.logits.width;
  REQUIRE(floats(op.logits) && width > 0 && width < i64{1} << 30);
  REQUIRE(ints(op.results, rows, sizeof(SampleResult) / 4) &&
          ints(op.settings, rows, sizeof(SampleSettings) / 4));
  REQUIRE(ints(op.masks, op.masks.rows, (width + 31) / 32) &&
          ints(op.adjustments, op.adjustments.rows, width));
}

void check_engram_gate(const EngramGate& op) {
  const i64 width = op.key_norm.width;
  REQUIRE(floats(op.key_norm, kStreams, width) && alike(op.query_norm, op.key_norm));
  REQUIRE(floats(op.streams, op.memory.rows, kStreams * width));
  REQUIRE(floats(op.memory, op.streams.rows, (kStreams + 1) * width));
}

void check_norm_heads(const NormHeads& op) {
  REQUIRE(floats(op.x) && floats(op.out, op.x.rows, op.out.width) && op.heads > 0 && op.head_width > 0);
  REQUIRE(op.x.width % op.heads == 0 && op.x.width / op.heads >= op.head_width);
  REQUIRE(op.out.width % op.heads == 0 && op.out.width / op.heads >= op.head_width);
  REQUIRE(floats(op.weight, 1, op.head_width) || floats(op.weight, 1, op.heads * op.head_width));
  REQUIRE(!op.angles || floats(op.angles, op.x.rows, op.angles.width));
  REQUIRE(op.angles.width % 2 == 0 && op.angles.width <= op.head_width);
}

void check_sigmoid_gate(const SigmoidGate& op) {
  REQUIRE(floats(op.x) && (alike(op.gates, op.x) || floats(op.gates, op.x.rows, 1)));
}

void check_blend_streams(const BlendStreams& op) {
  REQUIRE(alike(op.gates, op.streams) && floats(op.out, op.streams.rows, op.out.width));
  REQUIRE(op.out.width > 0 && op.streams.width > 0 && op.streams.width % op.out.width == 0);
}

void check_inject_streams(const InjectStreams& op) {
  REQUIRE(floats(op.y) && floats(op.gates, op.y.rows, op.gates.width));
  REQUIRE(floats(op.streams, op.y.rows, op.gates.width * op.y.width));
}

void check_match_streams(const MatchStreams& op) {
  REQUIRE(alike(op.queries, op.keys) && floats(op.out, op.keys.rows, op.out.width));
  REQUIRE(op.out.width > 0 && op.keys.width % op.out.width == 0);
}

void check_ring(const Pages& earlier, const View& x, i64 reach) {
  check_pages(earlier, x.rows);
  REQUIRE(floats(x) && earlier.type == Type::F32 && earlier.width == x.width &&
          earlier.page_entries >= reach);
}

void check_convolve(const Convolve& op) {
  check_ring(op.earlier, op.x, (op.taps.rows - 1) * op.dilation);
  REQUIRE(alike(op.out, op.x) && op.out.data != op.x.data && ints(op.positions, op.x.rows, 1));
  REQUIRE(floats(op.taps, op.taps.rows, op.x.width) && op.dilation > 0);
}

void check_pool_recent(const PoolRecent& op) {
  check_ring(op.earlier, op.x, op.ratio - 1);
  REQUIRE(floats(op.out, op.x.rows, op.out.width) && ints(op.positions, op.x.rows, 1) && op.ratio > 0);
  REQUIRE(op.x.width == (op.biases ? 2 : 1) * op.out.width);
  REQUIRE(!op.biases || floats(op.biases, op.ratio, op.out.width));
}

void check_expand_blocks(const ExpandBlocks& op) {
  const i64 rows = op.out.rows, whole = op.blocks.width * op.ratio;
  REQUIRE(ints(op.blocks, rows, op.blocks.width) && ints(op.positions, rows, 1) && op.ratio > 0);
  REQUIRE(ints(op.out, rows, whole) || ints(op.out, rows, whole + op.ratio - 1));
}

void check_delta_net(const DeltaNet& op) {
  const i64 rows = op.out.rows, heads = op.strengths.width;
  check_ring(op.earlier_keys, op.keys, kDeltaChunk);
  check_ring(op.earlier_decays, op.decays, kDeltaChunk);
  check_pages(op.state, rows);
  REQUIRE(floats(op.strengths, rows, heads) && heads > 0 && ints(op.positions, rows, 1));
  REQUIRE(alike(op.values, op.out) && op.out.width > 0 && op.out.width % heads == 0);
  REQUIRE(alike(op.queries, op.keys) && op.keys.rows == rows && op.keys.width > 0);
  REQUIRE(op.key_width > 0 && op.keys.width % op.key_width == 0);
  REQUIRE(floats(op.decays, rows, heads) || floats(op.decays, rows, heads * op.key_width));
  REQUIRE(floats(op.biases, 1, op.decays.width) && floats(op.rates, 1, heads));
  REQUIRE(op.state.type == Type::F32 &&
          op.state.width == delta_state_width(op.key_width, op.out.width / heads));
  REQUIRE(op.first_head >= 0 && op.first_head + heads <= op.state.table.width * op.state.page_entries);
}

}  // namespace

void check(const Operation& operation) {
#define CHECK(Op, name) \
  if (const Op* op = std::get_if<Op>(&operation)) return check_##name(*op);
  HALOQ_OPERATIONS(CHECK)
}

}  // namespace haloq
