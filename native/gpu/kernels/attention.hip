// Attention over cached keys and values.
//
// A context is cut into segments at fixed positions. Each has a softmax of its own, and they are joined in
// order: by the wave that made them, or by `attention_join` if they were shared out. The bits are the same.
#include "key_pages.h"
#include "softmax.h"

namespace haloq::gpu {
namespace {

DEVICE u32 heads_for_each_key(const Attention& op) { return 2 * u32(op.out.width) / u32(op.cache.width); }

// The softmax of the segments so far.
struct Joined {
  float largest = -1e30f, total = 0;
  float kept = 0, added = 0;  // the factors of the old sums and of the last segment's

  DEVICE void add(float segment_largest, float segment_total) {
    const float both = max(largest, segment_largest);
    kept = fast_exp2(largest - both), added = fast_exp2(segment_largest - both);
    largest = both;
    total = total * kept + segment_total * added;
  }
};

// Sixteen consecutive queries of one sequence and key head. With `any_width`, `chunks` is only the most.
template <u32 chunks, bool any_width = false>
class WaveAttention {
 public:
  DEVICE explicit WaveAttention(const SplitAttention& split)
      : split_(split), op_(split.attention), used_(any_width ? u32(op_.head_width) / 16 : chunks) {}

  // The entries are asked for while the last kernel still runs.
  DEVICE void run() {
    const i32 first = grid_z() * kSegmentEntries;
    const bool present = find_queries() && first < most_visible_;
    if (present && (split_.sums || op_.out.rows == op_.cache.table.rows)) prefetch_segment(first);
    await_inputs();
    if (present) attend_from(first);
    await_end();
  }

 private:
  DEVICE void attend_from(i32 first) {
    const float* rows[kLaneRows];
    UNROLL for (u32 r = 0; r < kLaneRows; ++r) rows[r] = op_.queries.row(row_[r]) + head_[r] * 16 * used_;
    UNROLL for (u32 c = 0; c < chunks; ++c) queries(c) = c < used_ ? load_rows(rows, 16 * c) : Rows{};

    Joined joined[kLaneRows];
    const i32 end = split_.sums ? first + 1 : most_visible_;
    ROLLED for (i32 start = first; start < end; start += kSegmentEntries) {
      Mean mean([](u32) { return -kInfinity; });
      const i32 stop = min(start + kSegmentEntries, most_visible_);
      i32 entry = start;
      ROLLED for (; entry + kStep <= min(stop, least_visible_); entry += kStep) attend<false>(mean, entry);
      ROLLED for (; entry < stop; entry += kStep) attend<true>(mean, entry);
      mean.finish();
      UNROLL for (u32 r = 0; r < kLaneRows; ++r) {
        if (!present_[r] || visible_[r] <= start) continue;
        split_.sums ? share(mean, r) : join(mean, r, joined[r], start);
      }
    }
  }

  static constexpr u32 kValueChunks = slice_columns(kTarget, 16 * chunks) / 16;
  static constexpr u32 kSlices = chunks / kValueChunks;
  static constexpr u32 kFragments = chunks > 8 ? (kDenseFragments + 1) / 2 : kDenseFragments;
  static constexpr i32 kStep = 16 * kFragments;
  using Mean = TiledMean<kValueChunks>;

  // Registers hold only so many of the widest queries.
  static constexpr u32 kHeldChunks = 8;
  DEVICE Rows& queries(u32 c) {
    if constexpr (chunks > kHeldChunks) {
      if (c >= kHeldChunks)
        return shared<Rows[chunks - kHeldChunks][32 * kAttentionWaves]>()[c - kHeldChunks][thread()];
    }
    return queries_[c];
  }

  DEVICE static u32 key_head() { return grid_y() / kSlices; }
  DEVICE static u32 first_column() { return grid_y() % kSlices * kValueChunks * 16; }

  // Sequence s has the tiles from starts[s] * group / 16 + s on, which leaves it enough.
  DEVICE bool find_queries() {
    const u32 group = heads_for_each_key(op_), tile = grid_x() * kAttentionWaves + wave();
    const auto start = [&](u32 sequence) { return *op_.cache.starts.row<u32>(sequence) * group; };
    u32 low = 0, high = op_.cache.table.rows;
    if (const u32 guess = min(tile, high - 1); start(guess) / 16 + guess <= tile)
      low = guess, high = guess + 1;
    while (low + 1 < high) {
      const u32 middle = (low + high) / 2;
      start(middle) / 16 + middle <= tile ? low = middle : high = middle;
    }
    sequence_ = low;
    const u32 first = start(low) + 16 * (tile - start(low) / 16 - low), end = start(low + 1);
    if (first >= end) return false;
    u32 least = ~0u, most = 0;
    UNROLL for (u32 r = 0; r < kLaneRows; ++r) {
      const u32 query = min(first + lane_row(r), end - 1);
      present_[r] = first + lane_row(r) < end;
      row_[r] = query / group, head_[r] = key_head() * group + query % group;
      visible_[r] = *op_.visible.row<i32>(row_[r]);
      least = min<u32>(least, visible_[r]), most = max<u32>(most, visible_[r]);
    }
    least_visible_ = same_in_wave(~wave_max(~least));
    most_visible_ = same_in_wave(wave_max(most));
    return true;
  }

  // In a decode step nobody else brings these entries into the cache.
  DEVICE void prefetch_segment(i32 first) const {
    constexpr u32 kPageLanes = 32 * kTile / kSegmentEntries;
    const i32 entry = first + lane() / kPageLanes * kTile;
    if (entry >= most_visible_) return;
    const u8* keys =
        page_of(op_.cache, sequence_, entry / kTile) + 2 * fragment_start(16 * used_, key_head(), 0, 0);
    for (u32 line = lane() % kPageLanes; line < 16 * used_; line += kPageLanes) {
      prefetch(keys + 128 * line);
      prefetch(keys + 2 * values_start(op_.cache) + 128 * line);
    }
  }

  // At the edge, some of the entries are hidden from some of the queries.
  template <bool at_edge>
  DEVICE void attend(Mean& mean, i32 first) {
    const u8* keys =
        page_of(op_.cache, sequence_, first / kTile) + 2 * fragment_start(16 * used_, key_head(), first, 0);
    const auto offset = [&](u32 f, u32 c) { return 2 * kFragmentValues * (f * used_ + c); };
    f32x8 scores[kFragments] = {};
    UNROLL for (u32 c = 0; c < chunks; ++c) {
      UNROLL for (u32 f = 0; f < kFragments; ++f) {
        if (c < used_) scores[f] = multiply(queries(c), load_columns(keys + offset(f, c)), scores[f]);
      }
    }
    UNROLL for (f32x8& fragment : scores) fragment *= op_.scale * kLog2E;
    if constexpr (at_edge) {
      PerRow<i32> visible;
      UNROLL for (u32 r = 0; r < kLaneRows; ++r) visible[r] = visible_[r] - first;
      Mean::hide(scores, visible);
    }
    const u8* values = keys + 2 * (values_start(op_.cache) + 16 * first_column());
    mean.add(scores, used_, [&](u32 f, u32 c) {
      const Columns columns = load_columns(values + offset(f, c));
      // An unwritten value may be a NaN, which a weight of zero does not cancel.
      return at_edge ? only_first(columns, most_visible_ - first - 16 * f) : columns;
    });
  }

  DEVICE u32 column(u32 r) const { return head_[r] * 16 * used_ + first_column(); }

  DEVICE void share(const Mean& mean, u32 r) const {
    const u32 row = grid_z() * u32(op_.out.rows) + row_[r];
    UNROLL for (u32 c = 0; c < kValueChunks; ++c) {
      if (c < used_) store_sums(split_.sums.row(row) + column(r) + 16 * c, r, mean.sums[c]);
    }
    if (column_of_sum(0) > 0 || first_column() > 0) return;
    store(split_.statistics.row(row) + 2 * head_[r], u32x2{bits_of(mean.largest[r]), bits_of(mean.total[r])});
  }

  // The sums so far wait in the output, which leaves the registers to the segment.
  DEVICE void join(const Mean& mean, u32 r, Joined& joined, i32 start) const {
    constexpr u32 kAtOnce = kLaneRows * kLaneRows;
    joined.add(mean.largest[r], mean.total[r]);
    const float factor = visible_[r] <= start + kSegmentEntries ? 1 / joined.total : 1;
    float* out = op_.out.row(row_[r]) + column(r);
    UNROLL for (u32 first = 0; first < kValueChunks; first += kAtOnce) {
      f32x8 sums[kAtOnce] = {};
      UNROLL for (u32 c = first; c < first + kAtOnce; ++c) {
        if (start > 0 && c < used_) load_sums(sums[c - first], r, out + 16 * c);
      }
      UNROLL for (u32 c = first; c < first + kAtOnce; ++c) {
        const f32x8 both = sums[c - first] * joined.kept + mean.sums[c] * joined.added;
        if (c < used_) store_sums(out + 16 * c, r, both * factor);
      }
    }
  }

  const SplitAttention& split_;
  const Attention& op_;
  const u32 used_;
  i32 sequence_, least_visible_, most_visible_;
  PerRow<u32> row_, head_;
  PerRow<i32> visible_;
  PerRow<bool> present_;
  Rows queries_[chunks < kHeldChunks ? chunks : kHeldChunks];
};

}  // namespace

// Grid: groups of kAttentionWaves tiles of queries, key heads times slices of their columns, segments.
EARLY_KERNEL(attention) { WaveAttention<8, true>(op).run(); }
EARLY_KERNEL(attention_64) { WaveAttention<4>(op).run(); }
EARLY_KERNEL(attention_128) { WaveAttention<8>(op).run(); }
EARLY_KERNEL(attention_256) { WaveAttention<16>(op).run(); }

// Grid: rows, groups of kJoinedColumns. All the threads load, and one adds for each column.
KERNEL(attention_join) {
  const Attention& attention = op.attention;
  const u32 column = grid_y() * kJoinedColumns + thread() % kJoinedColumns, own = thread() / kJoinedColumns;
  const u32 segments = (*attention.visible.row<u32>(grid_x()) + kSegmentEntries - 1) / kSegmentEntries;
  const u32 safe = min(column, u32(attention.out.width) - 1), head = safe / u32(attention.head_width);
  constexpr u32 kLoaders = 256 / kJoinedColumns, kLoads = 10, kAtOnce = kLoaders * kLoads;
  auto& loaded = shared<u32x4[kAtOnce][kJoinedColumns]>();
  Joined joined;
  float sum = 0;
  ROLLED for (u32 first = 0; first < segments; first += kAtOnce) {
    u32x4 parts[kLoads];
    UNROLL for (u32 i = 0; i < kLoads; ++i) {
      const u32 row = min(first + kLoaders * i + own, segments - 1) * u32(attention.out.rows) + grid_x();
      const u32x2 statistics =
          load_at<u32x2, 8>(op.statistics.data + (row * u32(op.statistics.stride) + 8 * head));
      parts[i] = u32x4{statistics[0], statistics[1],
                       load<u32>(op.sums.data + (row * u32(op.sums.stride) + 4 * safe))};
    }
    if (first) barrier();
    UNROLL for (u32 i = 0; i < kLoads; ++i) loaded[kLoaders * i + own][thread() % kJoinedColumns] = parts[i];
    barrier();
    const u32 count = own ? 0 : min(segments - first, kAtOnce);
    const auto add = [&](u32 i) {
      const u32x4 part = loaded[i][thread()];
      joined.add(float_of(part[0]), float_of(part[1]));
      sum = sum * joined.kept + float_of(part[2]) * joined.added;
    };
    u32 done = 0;
    ROLLED for (; done + 8 <= count; done += 8) { UNROLL for (u32 i = 0; i < 8; ++i) add(done + i); }
    ROLLED for (; done < count; ++done) add(done);
  }
  if (own || column != safe) return;
  attention.out.row(grid_x())[column] = sum * (1 / joined.total);
}

// Grid: rows, heads.
KERNEL(attention_exact) {
  const u32 head_width = op.head_width, key_head = grid_y() / heads_for_each_key(op);
  const i32 sequence = *op.cache.owners.row<i32>(grid_x());
  ExactMean mean(op.queries.row(grid_x()) + grid_y() * head_width, head_width, op.scale, -kInfinity);
  for (u32 entry = 0; entry < *op.visible.row<u32>(grid_x()); ++entry) {
    const u8* page = page_of(op.cache, sequence, entry / kTile);
    const auto at = [&](u32 place) {
      return op.cache.type == Type::F32 ? load<float>(page + 4 * place) : half_at(page + 2 * place);
    };
    mean.add([&](u32 i) { return at(key_place(head_width, key_head, entry, i)); },
             [&](u32 i) { return at(value_place(op.cache, head_width, key_head, entry, i)); });
  }
  mean.write(op.out.row(grid_x()) + grid_y() * head_width);
}

}  // namespace haloq::gpu
