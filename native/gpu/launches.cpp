#include "gpu/launches.h"

#include <utility>

namespace haloq::gpu {
namespace {

Grid by_chunks(const View& x) { return {x.rows, tiles(x.width, kChunk)}; }

void require_head_width(i64 width) {
  if (width <= kLargestHeadWidth) return;
  throw std::invalid_argument("the GPU takes heads up to " + std::to_string(kLargestHeadWidth) +
                              " wide, not " + std::to_string(width));
}

void copy(const Copy& op, const Context& context) {
  constexpr i64 kLongest = i64{kSpanChunkBytes} * 16384;
  Spans batch{};
  Grid grid{0, 0};
  for (const Span* span = op.spans; span != op.spans + op.count; ++span) {
    for (i64 done = 0; done < span->bytes; done += kLongest) {
      const i64 bytes = std::min(span->bytes - done, kLongest);
      batch.spans[grid.x++] = {span->to + done, span->from + done, bytes};
      grid.y = std::max(grid.y, tiles(bytes, kSpanChunkBytes));
      if (grid.x == kSpansPerLaunch || bytes == kLongest) {
        context.device.launch(kernel::copy, std::exchange(grid, Grid{0, 0}), batch);
      }
    }
  }
  context.device.launch(kernel::copy, grid, batch);
}

void zero(const Zero& op, const Context& context) {
  constexpr i64 kLongest = i64{kSpanChunkBytes} * 16384;
  View bytes{op.out.data, op.out.rows, row_bytes(op.out.type, op.out.width), op.out.stride, Type::U8};
  if (bytes.width == bytes.stride) bytes.width *= std::exchange(bytes.rows, 1);
  for (i64 left = bytes.width; left > 0; left -= kLongest, bytes.data += kLongest) {
    bytes.width = std::min(left, kLongest);
    context.device.launch(kernel::zero, {bytes.rows, tiles(bytes.width, kSpanChunkBytes)}, Zero{bytes});
  }
}

void gather(const Gather& op, const Context& context) {
  context.device.launch(kernel::gather, by_chunks(op.out), op);
}

void pack(const Pack& op, const Context& context) { context.device.launch(kernel::pack, {op.x.rows}, op); }

void scale(const Scale& op, const Context& context) {
  context.device.launch(kernel::scale, by_chunks(op.x), op);
}

void add(const Add& op, const Context& context) { context.device.launch(kernel::add, by_chunks(op.x), op); }

void rms_norm(const RmsNorm& op, const Context& context) {
  context.device.launch(kernel::rms_norm, {op.x.rows}, op);
}

void layer_norm(const LayerNorm& op, const Context& context) {
  context.device.launch(kernel::layer_norm, {op.x.rows}, op);
}

void gelu(const Gelu& op, const Context& context) {
  context.device.launch(kernel::gelu, by_chunks(op.x), op);
}

void swiglu(const Swiglu& op, const Context& context) {
  context.device.launch(kernel::swiglu, by_chunks(op.out), op);
}

void route(const Route& op, const Context& context) {
  context.device.launch(kernel::route, {op.logits.rows}, op);
}

void pool(const Pool& op, const Context& context) {
  context.device.launch(kernel::pool, by_chunks(op.out), op);
}

void store_keys(const StoreKeys& op, const Context& context) {
  context.device.launch(kernel::store_keys, by_chunks(op.keys), op);
}

void stream_weights(const StreamWeights& op, const Context& context) {
  StreamWeights plain = op;
  if (op.projection.type != Type::F16 && op.projection.type != Type::F32) {
    plain.projection = columns_of(Type::F32, op.projection.width);
    if (share_workspace(context, op.projection.rows, plain.projection) < op.projection.rows) refuse_row();
    gather({plain.projection, op.projection, {}}, context);
  }
  context.device.launch(kernel::stream_weights, {tiles(op.out.rows, kWeighedRows)}, plain);
}

void read_streams(const ReadStreams& op, const Context& context) {
  context.device.launch(kernel::read_streams, {op.out.rows}, op);
}

void write_streams(const WriteStreams& op, const Context& context) {
  context.device.launch(kernel::write_streams, by_chunks(op.y), op);
}

void rotate(const Rotate& op, const Context& context) {
  const i64 pairs = op.x.width / op.head_width * op.angles.width / 2;
  context.device.launch(kernel::rotate, {op.x.rows, tiles(pairs, kChunk)}, op);
}

void add_rows(const AddRows& op, const Context& context) {
  context.device.launch(kernel::add_rows, {op.moves.rows, tiles(op.sum.width, kChunk)}, op);
}

void engram_gate(const EngramGate& op, const Context& context) {
  context.device.launch(kernel::engram_gate, {op.streams.rows, kStreams}, op);
}

void attention(const Attention& op, const Context& context) {
  require_head_width(op.head_width);
  const i64 heads = op.out.width / op.head_width, key_heads = op.cache.width / 2 / op.head_width;
  if (context.exact || op.cache.type != Type::F16 || op.head_width > kFastHeadWidth) {
    return context.device.launch(kernel::attention_exact, {op.out.rows, heads}, op);
  }
  context.device.launch(kernel::attention, {op.out.rows * heads / key_heads, key_heads}, op);
}

void sparse_attention(const SparseAttention& op, const Context& context) {
  require_head_width(op.window.width);
  if (context.exact || op.window.width > kFastEntryWidth) {
    return context.device.launch(kernel::sparse_attention_exact, {op.out.rows, op.sinks.width}, op);
  }
  context.device.launch(kernel::sparse_attention, {op.out.rows, tiles(op.sinks.width, kSparseHeads)}, op);
}

void select(const Select& op, const Context& context) {
  const bool fast = !context.exact && op.keys.width <= kFastKeyWidth && op.keys.width % 16 == 0;
  // How much each row sees is known only to the GPU. The page table bounds it.
  const i64 positions = op.candidates == Candidates::Restrict ? op.blocks.width * op.block_entries
                                                              : op.keys.table.width * op.keys.page_entries;
  const i64 heads = tiles(op.head_weights.width, 16) * 16;
  Scores scores{op, 0, columns_of(Type::I32, positions), columns_of(Type::F16, heads * op.keys.width),
                columns_of(Type::F32, heads)};
  const i64 step = share_workspace(context, 4096, scores.queries, scores.head_weights, scores.ranks);
  for (; scores.first_row < op.selected.rows; scores.first_row += step) {
    const i64 rows = scores.ranks.rows = std::min(step, op.selected.rows - scores.first_row);
    if (fast) {
      context.device.launch(kernel::select_stage, {rows}, scores);
      context.device.launch(kernel::select_score, {tiles(rows, kScoredRows), tiles(positions, kScoredKeys)},
                            scores);
    } else {
      context.device.launch(kernel::select_score_exact, {rows, tiles(positions, kScoredKeys)}, scores);
    }
    context.device.launch(kernel::select_best, {rows, op.candidates == Candidates::Choose ? 2 : 1}, scores);
  }
}

}  // namespace

void launch(const Operation& operation, const Context& context) { HALOQ_OPERATIONS(HALOQ_CALL) }

}  // namespace haloq::gpu
