// Copying, and converting between formats.
#include "values.h"

namespace haloq::gpu {
namespace {

DEVICE bool is_whole(const u8* address) { return reinterpret_cast<u64>(address) % 4 == 0; }

// Visits this thread's share of the workgroup's chunk: in pieces of 16 bytes if they start at whole words,
// and the rest in single bytes.
template <class Piece, class Byte>
DEVICE void for_bytes(i64 bytes, bool in_words, Piece piece, Byte byte) {
  const i64 start = i64(grid_y()) * kSpanChunkBytes;
  if (start >= bytes) return;
  const u32 count = min<i64>(bytes - start, kSpanChunkBytes), in_pieces = in_words ? count / 16 * 16 : 0;
  UNROLL for (u32 i = 0; i < kSpanChunkBytes / 4096; ++i) {
    const u32 offset = 4096 * i + 16 * thread();
    if (offset < in_pieces) piece(start + offset);
  }
  ROLLED for (u32 i = in_pieces + thread(); i < count; i += 256) byte(start + i);
}

}  // namespace

KERNEL(copy) {
  const Span span = op.spans[grid_x()];
  for_bytes(
      span.bytes, is_whole(span.to) && is_whole(span.from),
      [&](i64 i) { store(span.to + i, load<u32x4>(span.from + i)); },
      [&](i64 i) { span.to[i] = span.from[i]; });
}

// Takes rows of bytes. Grid: rows, chunks of kSpanChunkBytes.
KERNEL(zero) {
  u8* row = op.out.row<u8>(grid_x());
  for_bytes(op.out.width, is_whole(row), [&](i64 i) { store(row + i, u32x4{}); }, [&](i64 i) { row[i] = 0; });
}

KERNEL(gather) {
  const Type type = op.table.type;
  const u8* row = op.table.row<u8>(op.ids ? *op.ids.row<i32>(grid_x()) : grid_x());
  const u32 width = op.out.width, end = min(width, (grid_y() + 1) * kChunk);
  float* out = op.out.row(grid_x());
  if (!is_quantised(type)) {
    for (u32 i = grid_y() * kChunk + thread(); i < end; i += 256) out[i] = entry_at(type, row, width, i);
  } else if (const u32 first = grid_y() * kChunk + 32 * thread(); first < end) {
    for_run(type, row, width, first, [&](u32 i, float value) { out[first + i] = value; });
  }
}

}  // namespace haloq::gpu
