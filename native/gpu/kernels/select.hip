// The indexer.
#include <fragments.h>

#include "best.h"

namespace haloq::gpu {
namespace {

// The positions of one row.
class Positions {
 public:
  DEVICE Positions(const Select& op, i64 row) : op_(op), row_(row), visible_(*op.visible.row<u32>(row)) {}

  DEVICE u32 count() const { return restricted() ? op_.blocks.width * op_.block_entries : visible_; }
  DEVICE i32 sequence() const { return *op_.keys.owners.row<i32>(row_); }

  // The entry at a position, or -1.
  DEVICE i32 entry(u32 position) const {
    if (position >= count()) return -1;
    if (!restricted()) return position;
    const u32 size = op_.block_entries;
    const i32 block = op_.blocks.row<i32>(row_)[position / size];
    const u32 entry = block * size + position % size;
    return block >= 0 && entry < visible_ ? entry : -1;
  }

 private:
  DEVICE bool restricted() const { return op_.candidates == Candidates::Restrict; }

  const Select& op_;
  const i64 row_;
  const u32 visible_;
};

template <Type type>
DEVICE float exact_score(const Select& op, i64 row, const u8* key) {
  const u32 heads = op.head_weights.width, width = op.keys.width;
  float score = 0;
  for (u32 head = 0; head < heads; ++head) {
    const u8* query = op.queries.row<u8>(row * heads + head);
    float dot = 0;
    for (u32 i = 0; i < width; ++i) dot += value_at<type>(query, width, i) * value_at<type>(key, width, i);
    score += op.head_weights.row(row)[head] * max(dot, 0.f);
  }
  return score;
}

}  // namespace

// Grid: rows.
KERNEL(select_stage) {
  const Select& select = op.select;
  const i64 row = op.first_row + grid_x();
  const u32 heads = select.head_weights.width, padded = op.head_weights.width,
            chunks = select.keys.width / 16;
  for (u32 head = thread(); head < padded; head += 256) {
    op.head_weights.row(grid_x())[head] = head < heads ? select.head_weights.row(row)[head] : 0;
  }
  for (u32 i = thread(); i < padded * chunks; i += 256) {
    const u8* query = select.queries.row<u8>(row * heads + min(i / chunks, heads - 1));
    const Halves halves = key_halves(select.keys.type, query, 16 * chunks, i % chunks);
    u16* fragment = op.queries.row<u16>(grid_x()) + 256 * (i / chunks / 16 * chunks + i % chunks);
    UNROLL for (u32 word = 0; word < 8; ++word) {
      store<u32>(fragment + fragment_place(i / chunks % 16, 2 * word), halves[word]);
    }
  }
}

// A wave keeps its 16 keys unpacked in registers for as long as the rows want the same ones. With
// `any_width`, `most_chunks` is only the most.
template <u32 most_chunks, bool any_width>
static DEVICE void score_keys(const Scores& op) {
  const Select& select = op.select;
  const u32 chunks = any_width ? select.keys.width / 16 : most_chunks,
            first = grid_y() * kScoredKeys + 16 * wave();
  const u32 end = min<u32>((grid_x() + 1) * op.rows_together, op.ranks.rows);
  Rows keys[most_chunks] = {};
  i32 held_sequence = -1, held_entries[kLaneRows] = {};
  for (u32 row = grid_x() * op.rows_together; row < end; ++row) {
    const Positions positions(select, op.first_row + row);
    if (i32(first) >= same_in_wave(positions.count())) continue;
    const i32 sequence = positions.sequence();
    i32 entries[kLaneRows];
    bool wanted = false, changed = sequence != held_sequence;
    UNROLL for (u32 r = 0; r < kLaneRows; ++r) {
      entries[r] = positions.entry(first + lane_row(r));
      wanted |= entries[r] >= 0;
      changed |= entries[r] >= 0 && entries[r] != held_entries[r];
    }
    const u32 heads = ballot(wanted) ? op.head_weights.width : 0;
    if (heads && changed) {
      const u8* rows[kLaneRows];
      UNROLL for (u32 r = 0; r < kLaneRows; ++r) {
        held_entries[r] = max(entries[r], 0);
        rows[r] = entry_of(select.keys, sequence, held_entries[r]);
      }
      held_sequence = sequence;
      if (select.keys.type == Type::F32) {
        const float* floats[kLaneRows];
        UNROLL for (u32 r = 0; r < kLaneRows; ++r) floats[r] = reinterpret_cast<const float*>(rows[r]);
        UNROLL for (u32 c = 0; c < most_chunks; ++c) {
          if (c < chunks) keys[c] = load_rows(floats, 16 * c);
        }
      } else {
        UNROLL for (u32 c = 0; c < most_chunks; ++c) {
          if (c < chunks)
            keys[c] = rows_from([&](u32 r) { return key_halves(Type::E2M1_32, rows[r], 16 * chunks, c); });
        }
      }
    }
    float scores[kLaneRows] = {};
    for (u32 head = 0; head < heads; head += 16) {
      const u8* queries = op.queries.row<u8>(row) + 32 * head * chunks;
      f32x8 dots = {}, weights = {};
      UNROLL for (u32 r = 0; r < kLaneRows; ++r) load_sums(weights, r, op.head_weights.row(row) + head);
      UNROLL for (u32 c = 0; c < most_chunks; ++c) {
        if (c < chunks) dots = multiply(keys[c], load_columns(queries + 512 * c), dots);
      }
      UNROLL for (u32 i = 0; i < 8; ++i) {
        scores[row_of_sum(i)] = fma(weights[i], max(dots[i], 0.f), scores[row_of_sum(i)]);
      }
    }
    UNROLL for (u32 r = 0; r < kLaneRows; ++r) {
      const float score = across_row(scores[r], [](float a, float b) { return a + b; });
      const u32 position = first + lane_row(r);
      if (column_of_sum(0) == 0 && position < positions.count()) {
        op.ranks.row<u32>(row)[position] = entries[r] < 0 ? 0 : rank_of(score);
      }
    }
  }
}

// Grid: groups of rows, groups of kScoredKeys positions.
KERNEL(select_score) { score_keys<kFastKeyWidth / 16, true>(op); }
KERNEL(select_score_128) { score_keys<8, false>(op); }

// Grid: rows, groups of kScoredKeys positions.
KERNEL(select_score_exact) {
  const Select& select = op.select;
  const i64 row = op.first_row + grid_x();
  const Positions positions(select, row);
  const u32 position = grid_y() * kScoredKeys + thread();
  if (position >= positions.count()) return;
  u32 rank = 0;
  if (const i32 entry = positions.entry(position); entry >= 0) {
    const u8* key = entry_of(select.keys, positions.sequence(), entry);
    rank = rank_of(select.keys.type == Type::F32 ? exact_score<Type::F32>(select, row, key)
                                                 : exact_score<Type::E2M1_32>(select, row, key));
  }
  op.ranks.row<u32>(grid_x())[position] = rank;
}

// Grid: rows, then a y of 0 for entries and 1 for blocks.
KERNEL(select_best) {
  const Select& select = op.select;
  const i64 row = op.first_row + grid_x();
  const Positions positions(select, row);
  const u32 count = same_in_wave(positions.count());
  const u32* ranks = op.ranks.row<u32>(grid_x());
  if (grid_y() == 0) {
    return write_best<8>(
        select.selected.row<i32>(row), select.selected.width, count, [&](u32 i) { return ranks[i]; },
        [&](u32 i) { return positions.entry(i); });
  }
  const u32 size = select.block_entries, blocks = (count + size - 1) / size;
  const auto rank = [&](u32 block) {
    if (block == blocks - 1) return ~0u;
    u32 best = 0;
    for (u32 i = 0; i < size; ++i) best = max(best, ranks[block * size + i]);
    return best;
  };
  write_best(select.blocks.row<i32>(row), select.blocks.width, blocks, rank, [](u32 block) { return block; });
}

}  // namespace haloq::gpu
