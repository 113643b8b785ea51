// Attention over a row's window and its global entries, each of which is key and value for all heads.
#include "softmax.h"

namespace haloq::gpu {
namespace {

// The two lists of one row: its window, then its global entries.
class Attended {
 public:
  DEVICE Attended(const SparseAttention& op, u32 row) : op_(op), row_(row) {}

  DEVICE Type type(bool global) const { return global ? op_.entries.type : op_.window.type; }

  DEVICE u32 count(bool global) const {
    if (!global) return op_.ranges.row<u32>(row_)[1];
    if (!op_.selected) return op_.visible ? *op_.visible.row<u32>(row_) : 0;
    const i32* selected = op_.selected.row<i32>(row_);
    u32 low = 0, high = op_.selected.width;
    if (selected[high - 1] >= 0) return high;
    while (low < high) {  // finds where the padding starts
      const u32 middle = (low + high) / 2;
      selected[middle] >= 0 ? low = middle + 1 : high = middle;
    }
    return low;
  }

  DEVICE const u8* entry(bool global, u32 i) const {
    if (!global) return op_.window.row<u8>(op_.ranges.row<u32>(row_)[0] + i);
    const u32 index = op_.selected ? op_.selected.row<u32>(row_)[i] : i;
    return entry_of(op_.entries, *op_.entries.owners.row<i32>(row_), index);
  }

 private:
  const SparseAttention& op_;
  const u32 row_;
};

constexpr u32 kSlices = 4;
constexpr u32 kChunks = kFastEntryWidth / 16;

// Sixteen entries, both ways round, with their rows in the order of operand_row().
struct Tile {
  u32x4 keys[16][2 * kChunks + 1];
  u32x4 values[2][kFastEntryWidth];
  f32x8 scores[kSparseHeads / 16][kSlices][32];

  DEVICE void put(u32 chunk, Halves halves) {
    keys[lane() % 16][2 * chunk] = low_part(halves);
    keys[lane() % 16][2 * chunk + 1] = high_part(halves);
    u16* column = reinterpret_cast<u16*>(values[operand_row() / 8] + 16 * chunk) + operand_row() % 8;
    UNROLL for (u32 i = 0; i < 16; ++i) column[8 * (i % 8 * 2 + i / 8)] = halves[i / 2] >> i % 2 * 16;
  }
  DEVICE Halves key(u32 chunk) const {
    return join(keys[lane() % 16][2 * chunk], keys[lane() % 16][2 * chunk + 1]);
  }
  DEVICE Halves value(u32 chunk) const {
    return join(values[0][16 * chunk + lane() % 16], values[1][16 * chunk + lane() % 16]);
  }
};

}  // namespace

// Grid: rows, groups of kSparseHeads. A wave has 16 heads and a quarter of the columns, so that its queries
// and sums stay in registers. The workgroup unpacks each entry once.
KERNEL(sparse_attention) {
  Tile& tile = shared<Tile>();
  const Attended attended(op, grid_x());
  const u32 width = op.window.width, heads = op.sinks.width, chunks = width / 16 / kSlices;
  const u32 team = wave() / kSlices, slice = wave() % kSlices,
            first_head = grid_y() * kSparseHeads + 16 * team;
  const u32 head = min(first_head + lane() % 16, heads - 1), column = head * width + 16 * chunks * slice;
  const float scale = 1 / sqrt(width);

  Halves queries[kChunks / kSlices] = {};
  UNROLL for (u32 c = 0; c < kChunks / kSlices; ++c) {
    if (c < chunks) queries[c] = f32_halves(op.queries.row(grid_x()) + column + 16 * c);
  }
  TiledMean<kChunks / kSlices> mean(chunks, op.sinks.row(0)[head]);
  ROLLED for (u32 global = 0; global < 2; ++global) {
    const u32 count = same_in_wave(attended.count(global));
    const auto locate = [&](u32 first) {
      return attended.entry(global, min(first + operand_row(), count - 1));
    };
    const u8* entry = count ? locate(0) : nullptr;
    for (u32 first = 0; first < count; first += 16) {
      const u32 chunk = thread() / 16;
      if (16 * chunk < width) tile.put(chunk, entry_halves(attended.type(global), entry, width, chunk));
      entry = locate(first + 16);
      barrier();
      if (first_head < heads) {
        f32x8 scores = {};
        UNROLL for (u32 c = 0; c < kChunks / kSlices; ++c) {
          if (c < chunks) scores = wmma(tile.key(slice * chunks + c), queries[c], scores);
        }
        tile.scores[team][slice][lane()] = scores;
      }
      barrier();
      if (first_head < heads) {
        f32x8 scores = tile.scores[team][0][lane()];
        UNROLL for (u32 s = 1; s < kSlices; ++s) scores += tile.scores[team][s][lane()];
        mean.add(scores * scale, count - first, [&](u32 c) { return tile.value(slice * chunks + c); });
      }
      barrier();
    }
  }
  mean.write(op.out.row(grid_x()) + column, first_head + lane() % 16 < heads);
}

// Grid: rows, heads.
KERNEL(sparse_attention_exact) {
  const Attended attended(op, grid_x());
  const u32 width = op.window.width;
  ExactMean mean(op.queries.row(grid_x()) + grid_y() * width, width, 1 / sqrt(width),
                 op.sinks.row(0)[grid_y()]);
  ROLLED for (u32 global = 0; global < 2; ++global) {
    const u32 count = attended.count(global);
    for (u32 i = 0; i < count; ++i) {
      const u8* entry = attended.entry(global, i);
      const auto at = [&](u32 column) { return entry_at(attended.type(global), entry, width, column); };
      mean.add(at, at);
    }
  }
  mean.write(op.out.row(grid_x()) + grid_y() * width);
}

}  // namespace haloq::gpu
