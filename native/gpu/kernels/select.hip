// The indexer.
#include "best.h"
#include "halves.h"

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
    store(op.queries.row<u8>(grid_x()) + 32 * i,
          key_halves(select.keys.type, query, 16 * chunks, i % chunks));
  }
}

// Grid: groups of kScoredRows, groups of kScoredKeys positions. A wave keeps its 16 keys unpacked in
// registers for as long as the rows want the same ones.
KERNEL(select_score) {
  constexpr u32 kChunks = kFastKeyWidth / 16;
  const Select& select = op.select;
  const u32 width = select.keys.width, first = grid_y() * kScoredKeys + 16 * wave();
  const u32 position = first + lane() % 16, end = min<u32>((grid_x() + 1) * kScoredRows, op.ranks.rows);
  Halves keys[kChunks] = {};
  i32 held_sequence = -1, held_entry = -1;
  for (u32 row = grid_x() * kScoredRows; row < end; ++row) {
    const Positions positions(select, op.first_row + row);
    if (i32(first) >= same_in_wave(positions.count())) continue;
    const i32 entry = positions.entry(position), sequence = positions.sequence();
    if (entry >= 0 && (entry != held_entry || sequence != held_sequence)) {
      const u8* key = entry_of(select.keys, sequence, entry);
      UNROLL for (u32 c = 0; c < kChunks; ++c) {
        if (16 * c < width) keys[c] = key_halves(select.keys.type, key, width, c);
      }
      held_entry = entry;
      held_sequence = sequence;
    }
    float score = 0;
    const u32 heads = ballot(entry >= 0) ? op.head_weights.width : 0;
    for (u32 head = 0; head < heads; head += 16) {
      const u8* query = op.queries.row<u8>(row) + 2 * (head + operand_row()) * width;
      f32x8 dots = {};
      UNROLL for (u32 c = 0; c < kChunks; ++c) {
        if (16 * c < width) dots = wmma(load<Halves>(query + 32 * c), keys[c], dots);
      }
      const f32x8 weights = load<f32x8>(op.head_weights.row(row) + (head + first_sum()));
      UNROLL for (i32 i = 0; i < 8; ++i) score = fma(weights[i], max(dots[i], 0.f), score);
    }
    score += from_lane_xor<16>(score);
    if (lane() < 16 && position < positions.count())
      op.ranks.row<u32>(row)[position] = entry < 0 ? 0 : rank_of(score);
  }
}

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
    return write_best(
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
