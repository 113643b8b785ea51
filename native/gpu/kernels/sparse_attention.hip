// Attention over a row's window and its global entries, each of which is key and value for all heads.
#include "softmax.h"

namespace haloq::gpu {
namespace {

// The two lists of one row: its window, then its global entries.
class Attended {
 public:
  DEVICE Attended(const SparseAttention& op, u32 row)
      : op_(op),
        row_(row),
        first_in_window_(op.ranges.row<u32>(row)[0]),
        entry_bytes_(row_bytes(op.entries.type, op.entries.width)),
        pages_(op.entries.table ? op.entries.table.row<const u8*>(*op.entries.owners.row<i32>(row))
                                : nullptr) {}

  DEVICE Type type(bool global) const { return global ? op_.entries.type : op_.window.type; }

  DEVICE u32 count(bool global) const {
    if (!global) return op_.ranges.row<u32>(row_)[1];
    if (!op_.selected) return op_.visible ? *op_.visible.row<u32>(row_) : 0;
    const i32* selected = op_.selected.row<i32>(row_);
    const u32 width = op_.selected.width;
    if (selected[width - 1] >= 0) return width;
    u32 count = 0;
    for (u32 i = lane(); i < width; i += 32) count += selected[i] >= 0;
    return wave_sum(count);
  }

  // Three steps, each of which ends in a load.
  struct Place {
    const u8* block;
    u32 offset;
    DEVICE const u8* address() const { return as_global(block) + offset; }
  };
  DEVICE u32 index(bool global, u32 i) const {
    return !global ? first_in_window_ + i : op_.selected ? op_.selected.row<u32>(row_)[i] : i;
  }
  DEVICE Place place(bool global, u32 index) const {
    if (!global) return {op_.window.row<u8>(index), 0};
    const u32 in_page = op_.entries.page_entries;
    return {pages_[index / in_page], u32(op_.entries.offset) + index % in_page * entry_bytes_};
  }
  DEVICE const u8* entry(bool global, u32 i) const { return place(global, index(global, i)).address(); }

 private:
  const SparseAttention& op_;
  const u32 row_, first_in_window_, entry_bytes_;
  const u8* const* const pages_;
};

// A wave has 16 heads and a slice of the columns, so that its queries and sums stay in registers.
constexpr u32 kSlices = kSparseSlices;
constexpr u32 kChunks = kFastEntryWidth / 16 / kSlices;
constexpr u32 kFragments = EntryTile::kFragments, kEntries = 16 * kFragments;
static_assert(kEntries == sparse_entries(kTarget));

struct SparseMemory {
  EntryTile entries;
  u32x4 scores[sparse_heads(kTarget) / 16][kSlices][kFragments][2][32];

  DEVICE void put_scores(u32 team, u32 slice, u32 fragment, f32x8 sums) {
    scores[team][slice][fragment][0][lane()] = low_part(Halves(sums));
    scores[team][slice][fragment][1][lane()] = high_part(Halves(sums));
  }
  DEVICE f32x8 scores_of(u32 team, u32 slice, u32 fragment) const {
    return f32x8(join(scores[team][slice][fragment][0][lane()], scores[team][slice][fragment][1][lane()]));
  }
};
static_assert(kTarget == Target::Gfx1151 ||
              i32{sizeof(SparseMemory)} <= sparse_workgroup(kTarget).shared_bytes);

// One list's tiles. Each load that an entry needs is started a tile before the one that depends on it.
class EntryStream {
 public:
  DEVICE EntryStream(const Attended& attended, bool global, u32 count, u32 width, u32 tile)
      : attended_(attended), type_(attended.type(global)), global_(global), count_(count), width_(width) {
    const u32 first = index_at(tile), second = index_at(tile + 1);
    index_ = index_at(tile + 2);
    const Attended::Place nearest = attended.place(global, first);
    place_ = attended.place(global, second);
    fetch(nearest);
  }

  DEVICE void put(EntryTile& tile) const {
    chunks_.unpack(
        type_, width_, [&](u32 i) { return chunk(i); },
        [&](u32 i, Halves halves) { tile.put(EntryTile::own_chunk(i), halves); });
  }

  DEVICE void move_past(u32 tile) {
    if ((tile + 1) * kEntries >= count_) return;
    fetch(place_);
    place_ = attended_.place(global_, index_);
    index_ = index_at(tile + 3);
  }

 private:
  DEVICE u32 index_at(u32 tile) const {
    return attended_.index(global_, min(tile * kEntries + EntryTile::own_entry(), count_ - 1));
  }
  DEVICE u32 chunk(u32 i) const { return min(EntryTile::own_chunk(i), width_ / 16 - 1); }
  DEVICE void fetch(Attended::Place place) {
    chunks_.fetch(type_, place.address(), width_, [&](u32 i) { return chunk(i); });
  }

  const Attended& attended_;
  const Type type_;
  const bool global_;
  const u32 count_, width_;
  u32 index_;
  Attended::Place place_;
  EntryChunks<EntryTile::kThreadChunks> chunks_;
};

// Sixteen columns from `first` on, in the form of sums, where a lane has both values of each pair.
DEVICE f32x8 turned(const SparseAttention& op, u32 width, u32 first, f32x8 x, bool back) {
  const u32 plain = width - u32(op.angles.width);
  if (first + 16 <= plain) return x;
  UNROLL for (u32 i = 0; i < 8; i += 2) {
    const i32 column = first + column_of_sum(i) - plain;  // among those that turn
    const float* angle = op.angles.row(grid_x()) + u32(max(column, 0));
    const float a = x[i], b = x[i + 1], cos = angle[0], sin = back ? -angle[1] : angle[1];
    x[i] = column < 0 ? a : a * cos - b * sin;
    x[i + 1] = column < 0 ? b : a * sin + b * cos;
  }
  return x;
}

// A block of 32 columns. Adding and taking away a large number leaves a value three bits after its first.
DEVICE void round_to_e4m3(f32x8& low, f32x8& high) {
  PerRow<float> largest, least_normal;
  UNROLL for (float& own : largest) own = 1e-4f;
  UNROLL for (u32 i = 0; i < 8; ++i) {
    largest[row_of_sum(i)] = max(largest[row_of_sum(i)], max(abs(low[i]), abs(high[i])));
  }
  UNROLL for (u32 r = 0; r < kLaneRows; ++r) {
    const float of_block = across_row(largest[r], [](float a, float b) { return max(a, b); });
    least_normal[r] = from_e8m0(e8m0_above(of_block / 448) - 6);
  }
  const auto rounded = [&](float value, u32 i) {
    const float large =
        float_of(bits_of(max(abs(value), least_normal[row_of_sum(i)])) & 0x7f800000) * 0x1.8p20f;
    return value + large - large;
  };
  UNROLL for (u32 i = 0; i < 8; ++i) low[i] = rounded(low[i], i), high[i] = rounded(high[i], i);
}

// A wave's sixteen heads. Those from `end` on repeat the one before, and are not written.
struct Heads {
  u32 first, end;

  DEVICE bool any() const { return first < end; }
  DEVICE u32 own(u32 r) const { return min(first + lane_row(r), end - 1); }

  template <u32 chunks>
  DEVICE TiledMean<chunks> empty_mean(const SparseAttention& op) const {
    return TiledMean<chunks>([&](u32 r) { return op.sinks.row(0)[own(r)] * kLog2E; });
  }

  // The mean has `used` chunks of columns, from `column` on.
  template <bool turns_and_rounds, u32 chunks>
  DEVICE void write(const SparseAttention& op, TiledMean<chunks>& mean, u32 width, u32 column,
                    u32 used) const {
    mean.finish();
    PerRow<float> factors;
    UNROLL for (u32 r = 0; r < kLaneRows; ++r) factors[r] = 1 / mean.total[r];
    UNROLL for (u32 c = 0; c < chunks; ++c) {
      mean.sums[c] *= for_each_sum(factors);
      if (turns_and_rounds) mean.sums[c] = turned(op, width, column + 16 * c, mean.sums[c], true);
    }
    if (turns_and_rounds && op.rounds) {
      UNROLL for (u32 c = 0; c < chunks; c += 2) round_to_e4m3(mean.sums[c], mean.sums[c + 1]);
    }
    UNROLL for (u32 r = 0; r < kLaneRows; ++r) {
      if (first + lane_row(r) >= end) continue;
      UNROLL for (u32 c = 0; c < chunks; ++c) {
        if (c < used) store_sums(op.out.row(grid_x()) + (own(r) * width + column) + 16 * c, r, mean.sums[c]);
      }
    }
  }
};

// Scores tiles of entries. The workgroup unpacks each once for all its heads.
template <bool turns>
class Scorer {
 public:
  DEVICE Scorer(const SharedHeads& shared_heads, u32 width)
      : chunks(width / 16 / kSlices),
        heads{grid_y() * shared_heads.heads + 16 * team,
              min<u32>((grid_y() + 1) * shared_heads.heads, shared_heads.attention.sinks.width)},
        scale_(kLog2E / sqrt(width)) {
    const SparseAttention& op = shared_heads.attention;
    if (!heads.any()) return;
    f32x8 values[kChunks] = {};
    UNROLL for (u32 c = 0; c < kChunks; ++c) {
      UNROLL for (u32 r = 0; r < kLaneRows; ++r) {
        if (c < chunks)
          load_sums(values[c], r, op.queries.row(grid_x()) + (heads.own(r) * width + column()) + 16 * c);
      }
    }
    UNROLL for (u32 c = 0; c < kChunks; ++c) {
      if (turns) values[c] = turned(op, width, column() + 16 * c, values[c], false);
      UNROLL for (u32 i = 0; i < 8; ++i) values[c][i] = clamp(values[c][i], kLargestHalf);
      queries_[c] = sums_as_rows(values[c]);
    }
  }

  DEVICE static SparseMemory& memory() { return large_shared<SparseMemory>(); }
  DEVICE u32 column() const { return 16 * chunks * slice; }

  // Leaves the tile, and each slice's part of its scores, in shared memory.
  DEVICE void start(EntryStream& stream, u32 tile) const {
    stream.put(memory().entries);
    stream.move_past(tile);
    barrier();
    if (!heads.any()) return;
    f32x8 scores[kFragments] = {};
    UNROLL for (u32 c = 0; c < kChunks; ++c) {
      UNROLL for (u32 f = 0; f < kFragments; ++f) {
        if (c < chunks)
          scores[f] = multiply(queries_[c], memory().entries.keys(f, slice * chunks + c), scores[f]);
      }
    }
    UNROLL for (u32 f = 0; f < kFragments; ++f) memory().put_scores(team, slice, f, scores[f]);
  }

  // After a barrier. So many of the tile's entries exist.
  DEVICE void finish(f32x8 (&scores)[kFragments], i32 entries) const {
    UNROLL for (u32 f = 0; f < kFragments; ++f) {
      scores[f] = memory().scores_of(team, 0, f);
      UNROLL for (u32 other = 1; other < kSlices; ++other) scores[f] += memory().scores_of(team, other, f);
      scores[f] *= scale_;
    }
    PerRow<i32> visible;
    UNROLL for (i32& own : visible) own = entries;
    TiledMean<kChunks>::hide(scores, visible);
  }

  const u32 team = wave() / kSlices, slice = wave() % kSlices, chunks;
  const Heads heads;

 private:
  const float scale_;
  Rows queries_[kChunks] = {};
};

template <bool turns_and_rounds>
DEVICE void attend(const SharedHeads& shared_heads, u32 width) {
  const SparseAttention& op = shared_heads.attention;
  const Attended attended(op, grid_x());
  const Scorer<turns_and_rounds> scorer(shared_heads, width);
  auto mean = scorer.heads.template empty_mean<kChunks>(op);
  ROLLED for (u32 global = 0; global < 2; ++global) {
    const u32 count = same_in_wave(attended.count(global));
    if (count == 0) continue;
    EntryStream stream(attended, global, count, width, 0);
    ROLLED for (u32 first = 0; first < count; first += kEntries) {
      scorer.start(stream, first / kEntries);
      barrier();
      if (scorer.heads.any()) {
        f32x8 scores[kFragments];
        scorer.finish(scores, count - first);
        mean.add(scores, scorer.chunks, [&](u32 f, u32 c) {
          return scorer.memory().entries.values(f, scorer.slice * scorer.chunks + c);
        });
      }
      barrier();
    }
  }
  scorer.heads.template write<turns_and_rounds>(op, mean, width, scorer.column(), scorer.chunks);
}

// A tile as it passes from `sparse_scores` to `sparse_mean`: its values, and then its scores for each 16
// heads.
struct ScoredTile {
  static constexpr u32 kValueFragments = kFastEntryWidth / 16 * kFragments;
  static_assert(32 * kValueFragments * sizeof(Columns) == scored_tile_bytes(kTarget, 0));

  DEVICE ScoredTile(const SharedHeads& op, u32 tile)
      : data(op.tiles.row<u8>(grid_x() * op.most_tiles + tile)) {}
  DEVICE Columns& values(u32 fragment, u32 chunk) const {
    return reinterpret_cast<Columns*>(data)[32 * (chunk * kFragments + fragment) + lane()];
  }
  DEVICE f32x8& scores(u32 first_head, u32 fragment) const {
    return reinterpret_cast<f32x8*>(
        data + scored_tile_bytes(kTarget, 0))[32 * (first_head / 16 * kFragments + fragment) + lane()];
  }

  u8* data;
};

}  // namespace

// Grid: rows, groups of heads.
KERNEL(sparse_attention) { attend<false>(op, op.attention.window.width); }
KERNEL(sparse_attention_512) { attend<true>(op, 512); }

// With few rows, the same arithmetic in two kernels. This one shares out the tiles, and the next the columns.
// Grid: rows, groups of heads, shares of the tiles.
KERNEL(sparse_scores) {
  const Attended attended(op.attention, grid_x());
  const u32 counts[] = {u32(same_in_wave(attended.count(false))), u32(same_in_wave(attended.count(true)))};
  const u32 in_window = (counts[0] + kEntries - 1) / kEntries,
            all = in_window + (counts[1] + kEntries - 1) / kEntries;
  if (thread() + grid_y() + grid_z() == 0) *op.tile_counts.row<u32>(grid_x()) = all;
  const u32 share = (all + op.shares - 1) / op.shares, first = grid_z() * share,
            end = min(first + share, all);
  if (first >= end) return;
  const Scorer<true> scorer(op, 512);
  constexpr u32 kWaves = sparse_workgroup(kTarget).threads / 32;
  ROLLED for (u32 global = 0; global < 2; ++global) {
    const u32 before = global ? in_window : 0, count = global ? counts[1] : counts[0];
    const u32 start = max(first, before), stop = global ? end : min(end, in_window);
    if (start >= stop) continue;
    EntryStream stream(attended, global, count, 512, start - before);
    ROLLED for (u32 tile = start; tile < stop; ++tile) {
      const ScoredTile scored(op, tile);
      scorer.start(stream, tile - before);
      if (grid_y() == 0) {
        UNROLL for (u32 more = 0; more < ScoredTile::kValueFragments; more += kWaves) {
          const u32 fragment = wave() % kFragments, chunk = (wave() + more) / kFragments;
          scored.values(fragment, chunk) = scorer.memory().entries.values(fragment, chunk);
        }
      }
      barrier();
      if (!scorer.heads.any() || scorer.slice != scorer.team % kSlices) continue;
      f32x8 scores[kFragments];
      scorer.finish(scores, count - (tile - before) * kEntries);
      UNROLL for (u32 f = 0; f < kFragments; ++f) scored.scores(scorer.heads.first, f) = scores[f];
    }
  }
}

// Grid: rows, groups of kMeanHeads, groups of kMeanColumns.
KERNEL(sparse_mean) {
  constexpr u32 kOwnChunks = kMeanColumns / 16, kAhead = 3;
  const Heads heads{grid_y() * kMeanHeads + 16 * wave(), u32(op.attention.sinks.width)};
  if (!heads.any()) return;
  const u32 count = same_in_wave(*op.tile_counts.row<u32>(grid_x()));
  f32x8 scores[kAhead][kFragments];
  Columns values[kAhead][kFragments][kOwnChunks];
  const auto fetch = [&](u32 i, u32 tile) {
    const ScoredTile scored(op, min(tile, op.most_tiles - 1));
    UNROLL for (u32 f = 0; f < kFragments; ++f) {
      scores[i][f] = scored.scores(heads.first, f);
      UNROLL for (u32 c = 0; c < kOwnChunks; ++c) values[i][f][c] =
          scored.values(f, kOwnChunks * grid_z() + c);
    }
  };
  UNROLL for (u32 i = 0; i < kAhead; ++i) fetch(i, i);
  auto mean = heads.empty_mean<kOwnChunks>(op.attention);
  ROLLED for (u32 first = 0; first < count; first += kAhead) {
    UNROLL for (u32 i = 0; i < kAhead; ++i) {
      if (first + i >= count) break;
      mean.add(scores[i], kOwnChunks, [&](u32 f, u32 c) { return values[i][f][c]; });
      fetch(i, min(first + i + kAhead, count - 1));
    }
  }
  heads.write<true>(op.attention, mean, 512, kMeanColumns * grid_z(), kOwnChunks);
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
