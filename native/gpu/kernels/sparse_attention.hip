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

// A wave has 16 heads and a slice of the columns, so that its queries and sums stay in registers.
constexpr u32 kChunks = most_value_columns(kTarget) / 16;
constexpr u32 kSlices = kFastEntryWidth / 16 / kChunks;
constexpr u32 kFragments = EntryTile::kFragments;

struct SparseMemory {
  EntryTile entries;
  u32x4 scores[kSparseHeads / 16][kSlices][kFragments][2][32];

  DEVICE void put_scores(u32 team, u32 slice, u32 fragment, f32x8 sums) {
    scores[team][slice][fragment][0][lane()] = low_part(Halves(sums));
    scores[team][slice][fragment][1][lane()] = high_part(Halves(sums));
  }
  DEVICE f32x8 scores_of(u32 team, u32 slice, u32 fragment) const {
    return f32x8(join(scores[team][slice][fragment][0][lane()], scores[team][slice][fragment][1][lane()]));
  }
};
static_assert(kTarget == Target::Gfx1151 || sizeof(SparseMemory) <= sparse_workgroup(kTarget).shared_bytes);

DEVICE void unpack_entries(EntryTile& tile, Type type, const u8* entry, u32 width) {
  with_entry_type(type, [&](auto known) {
    Halves halves[EntryTile::kThreadChunks];
    UNROLL for (u32 i = 0; i < EntryTile::kThreadChunks; ++i) {
      halves[i] =
          entry_halves<decltype(known)::kValue>(entry, width, min(EntryTile::own_chunk(i), width / 16 - 1));
    }
    UNROLL for (u32 i = 0; i < EntryTile::kThreadChunks; ++i) tile.put(EntryTile::own_chunk(i), halves[i]);
  });
}

// The workgroup unpacks each entry once for all its heads.
DEVICE void attend(const SharedHeads& shared_heads, u32 width) {
  const SparseAttention& op = shared_heads.attention;
  SparseMemory& memory = large_shared<SparseMemory>();
  const Attended attended(op, grid_x());
  const u32 chunks = width / 16 / kSlices, team = wave() / kSlices, slice = wave() % kSlices;
  const u32 first_head = grid_y() * shared_heads.heads + 16 * team;
  const u32 end_head = min<u32>((grid_y() + 1) * shared_heads.heads, op.sinks.width);
  const auto head = [&](u32 r) { return min(first_head + lane_row(r), end_head - 1); };
  const auto column = [&](u32 r) { return head(r) * width + 16 * chunks * slice; };
  const float scale = kLog2E / sqrt(width);

  Rows queries[kChunks] = {};
  const float* rows[kLaneRows];
  UNROLL for (u32 r = 0; r < kLaneRows; ++r) rows[r] = op.queries.row(grid_x()) + column(r);
  if (first_head < end_head) {
    UNROLL for (u32 c = 0; c < kChunks; ++c) {
      if (c < chunks) queries[c] = load_rows(rows, 16 * c);
    }
  }
  TiledMean<kChunks> mean([&](u32 r) { return op.sinks.row(0)[head(r)] * kLog2E; });
  ROLLED for (u32 global = 0; global < 2; ++global) {
    const u32 count = same_in_wave(attended.count(global));
    const auto locate = [&](u32 first) {
      return attended.entry(global, min(first + EntryTile::own_entry(), count - 1));
    };
    const u8* entry = count ? locate(0) : nullptr;
    for (u32 first = 0; first < count; first += 16 * kFragments) {
      unpack_entries(memory.entries, attended.type(global), entry, width);
      barrier();
      entry = locate(first + 16 * kFragments);
      if (first_head < end_head) {
        f32x8 scores[kFragments] = {};
        UNROLL for (u32 c = 0; c < kChunks; ++c) {
          UNROLL for (u32 f = 0; f < kFragments; ++f) {
            if (c < chunks)
              scores[f] = multiply(queries[c], memory.entries.keys(f, slice * chunks + c), scores[f]);
          }
        }
        UNROLL for (u32 f = 0; f < kFragments; ++f) memory.put_scores(team, slice, f, scores[f]);
      }
      prefetch(entry + min(64 * EntryTile::own_chunk(0), width / 2));
      barrier();
      if (first_head < end_head) {
        f32x8 scores[kFragments];
        UNROLL for (u32 f = 0; f < kFragments; ++f) {
          scores[f] = memory.scores_of(team, 0, f);
          UNROLL for (u32 other = 1; other < kSlices; ++other) scores[f] += memory.scores_of(team, other, f);
          scores[f] *= scale;
        }
        PerRow<i32> visible;
        UNROLL for (i32& own : visible) own = count - first;
        mean.hide(scores, visible);
        mean.add(scores, chunks, [&](u32 f, u32 c) { return memory.entries.values(f, slice * chunks + c); });
      }
      barrier();
    }
  }
  mean.finish();
  UNROLL for (u32 r = 0; r < kLaneRows; ++r) {
    if (first_head + lane_row(r) >= end_head) continue;
    const float factor = 1 / mean.total[r];
    UNROLL for (u32 c = 0; c < kChunks; ++c) {
      if (c < chunks) store_sums(op.out.row(grid_x()) + column(r) + 16 * c, r, mean.sums[c] * factor);
    }
  }
}

}  // namespace

// Grid: rows, groups of heads.
KERNEL(sparse_attention) { attend(op, op.attention.window.width); }
KERNEL(sparse_attention_512) { attend(op, 512); }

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
