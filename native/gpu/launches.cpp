#include "gpu/launches.h"

#include <utility>

namespace haloq::gpu {
namespace {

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
    context.device.launch(kernel::zero, {bytes.rows, tiles(bytes.width, kSpanChunkBytes)}, Zero{bytes},
                          {written(bytes)});
  }
}

void gather(const Gather& op, const Context& context) {
  context.device.launch(kernel::gather, by_chunks(op.out), op);
}

void pack(const Pack& op, const Context& context) { context.device.launch(kernel::pack, {op.x.rows}, op); }

void scale(const Scale& op, const Context& context) {
  context.launch_step(kernel::scale, by_chunks(op.x), op);
}

void add(const Add& op, const Context& context) { context.launch_step(kernel::add, by_chunks(op.x), op); }

void rms_norm(const RmsNorm& op, const Context& context) {
  context.launch_step(kernel::rms_norm, {op.x.rows}, op);
}

void layer_norm(const LayerNorm& op, const Context& context) {
  context.device.launch(kernel::layer_norm, {op.x.rows}, op);
}

void gelu(const Gelu& op, const Context& context) {
  context.device.launch(kernel::gelu, by_chunks(op.x), op);
}

void swiglu(const Swiglu& op, const Context& context) {
  context.launch_step(kernel::swiglu, by_chunks(op.out), op);
}

void route(const Route& op, const Context& context) {
  if (op.logits.width > kMostExperts)
    throw std::invalid_argument("the GPU chooses among up to " + std::to_string(kMostExperts) + " experts");
  context.device.launch(kernel::route, {op.logits.rows}, op,
                        {written(op.ids), written(op.weights), {op.logits}, {op.biases}, {op.bias_rows}});
}

void pool(const Pool& op, const Context& context) {
  context.device.launch(kernel::pool, by_chunks(op.out), op);
}

void store_keys(const StoreKeys& op, const Context& context) {
  context.launch_step(kernel::store_keys, by_chunks(op.keys), op);
}

void stream_weights(const StreamWeights& op, Context context) {
  const i64 chunks = tiles(op.streams.width, kChunk);
  StreamSums all{op, columns_of(Type::F32, chunks * kStreamSums)};
  if (op.projection.type != Type::F16 && op.projection.type != Type::F32) {
    View& plain = all.weights.projection = columns_of(Type::F32, op.projection.width);
    if (share_workspace(context, op.projection.rows, plain) < op.projection.rows) refuse_row();
    gather({plain, op.projection, {}}, context);
    context.reserve(plain.rows * plain.stride);
  }
  context.reserve(context.workspace_bytes /
                  2);  // so that the rows of a product can be staged in the same launch
  const i64 step = share_workspace(context, op.out.rows, all.sums);
  for (i64 first = 0; first < op.out.rows; first += step) {
    const i64 rows = std::min(step, op.out.rows - first);
    all.weights.out = rows_of(op.out, first, rows), all.weights.streams = rows_of(op.streams, first, rows);
    const Device::Request sums{
        rows > kFewWeighedRows ? kernel::stream_weights_sum : kernel::stream_weights_sum_few,
        {tiles(rows, weighed_rows(rows)), chunks},
        all,
        {written(rows_of(all.sums, 0, rows)), {all.weights.streams}, {all.weights.projection}}};
    if (context.device.overlaps_launches) {
      context.device.postpone(sums);
      context.device.postpone(
          {kernel::stream_weights, {rows}, all, RowFusion::step_of(all, {rows}).accesses});
    } else {
      context.device.launch(sums);
      context.launch_step(kernel::stream_weights, {rows}, all);
    }
  }
}

void read_streams(const ReadStreams& op, const Context& context) {
  context.launch_step(kernel::read_streams, {op.out.rows}, op);
}

void write_streams(const WriteStreams& op, const Context& context) {
  context.launch_step(kernel::write_streams, by_chunks(op.y), op);
}

void rotate(const Rotate& op, const Context& context) {
  const i64 pairs = op.x.width / op.head_width * op.angles.width / 2;
  context.launch_step(kernel::rotate, {op.x.rows, tiles(pairs, kChunk)}, op);
}

void add_experts(const AddExperts& op, const Context& context) {
  context.launch_step(kernel::add_experts, by_chunks(op.sum), op);
}

void engram_gate(const EngramGate& op, const Context& context) {
  context.device.launch(kernel::engram_gate, {op.streams.rows, kStreams}, op);
}

void group_pairs(const GroupPairs& op, const Context& context) {
  context.device.launch(
      kernel::group_pairs, {op.starts.width - 1}, op,
      {written(op.pairs), written(op.places), written(op.starts), written(op.tally), {op.ids}});
}

void store_entries(const StoreEntries& op, const Context& context) {
  context.device.launch(kernel::store_entries, {op.x.rows}, op,
                        {any_pages(true), {op.entries.table}, {op.entries.owners}, {op.x}, {op.indices}});
}

void extend_recent(const ExtendRecent& op, const Context& context) {
  const Pages& recent = op.recent;
  context.device.launch(kernel::extend_recent, {op.joined.rows}, op,
                        {written(op.joined),
                         any_pages(true),
                         {recent.table},
                         {recent.starts},
                         {recent.owners},
                         {op.x},
                         {op.positions}});
}

}  // namespace

void launch(const Operation& operation, const Context& context) { HALOQ_OPERATIONS(HALOQ_CALL) }

}  // namespace haloq::gpu
