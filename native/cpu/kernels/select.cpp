// The indexer. Keys are unpacked a panel at a time, like weights, and each panel's scores go straight into a
// running top-k, so no row of scores is ever held. Packed keys and queries are small integers, and their
// product is exact.
#include <algorithm>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/pages.h"
#include "cpu/kernels/tiles.h"

namespace haloq::cpu::HALOQ_ISA {
namespace {

constexpr i64 kTaskRows = 32;

struct Scored {
  float score;
  i32 index;
};

// The best of a stream with rising indices. Only a score above `threshold` can still be among them.
struct Best {
  Scored* items;  // room for 2 * top
  i64 top;
  i64 count = 0;
  float threshold = -kInfinity;

  void add(Scored item) {
    items[count++] = item;
    if (count == 2 * top) cut();
  }
  void cut() {
    std::nth_element(items, items + top - 1, items + count, [](Scored a, Scored b) {
      return a.score > b.score || (a.score == b.score && a.index < b.index);
    });
    count = top;
    threshold = items[top - 1].score;
  }
  void write(i32* out) {
    if (count > top) cut();
    std::sort(items, items + count, [](Scored a, Scored b) { return a.index < b.index; });
    for (i64 i = 0; i < top; ++i) out[i] = i < count ? items[i].index : -1;
  }
};

struct Query {
  i64 visible;
  InputBlock* blocks;
  Best entries;
  Best candidates;
  Scored open_block;  // its later entries may still raise its score

  void raise_block(Scored block) {
    if (block.index == open_block.index)
      return void(open_block.score = greater(open_block.score, block.score));
    if (open_block.index >= 0) candidates.add(open_block);
    open_block = block;
  }
};

// Scores rows of one sequence together.
class Scorer {
 public:
  Scorer(const Select& op, i64 first_row, i64 rows, Scratch scratch)
      : op_(op),
        pages_(op.keys, first_row),
        first_row_(first_row),
        rows_(rows),
        heads_(op.head_weights.width),
        width_(op.keys.width),
        packed_(op.keys.type != Type::F32),
        choosing_(op.candidates == Candidates::Choose),
        queries_(scratch.take<Query>(rows)),
        block_panel_(scratch.take<WeightBlock>(width_ / kBlock * kPanelVectors)),
        float_panel_(scratch.take<float>(ceil_div(width_, kBlock) * kBlock * kPanelRows)),
        dots_(scratch.take<float>(heads_ * kPanelRows)) {
    const i64 top = op.selected.width, top_blocks = choosing_ ? op.blocks.width : 0, blocks = width_ / kBlock;
    for (i64 row = 0; row < rows; ++row) {
      queries_[row] = {int_at(op.visible, first_row + row),
                       scratch.take<InputBlock>(heads_ * blocks),
                       {scratch.take<Scored>(2 * top), top},
                       {scratch.take<Scored>(2 * top_blocks), top_blocks},
                       {0, -1}};
      for (i64 head = 0; packed_ && head < heads_; ++head) {
        unpack_index_query(queries_[row].blocks + head * blocks,
                           op.queries.row<u8>((first_row + row) * heads_ + head), width_);
      }
    }
  }

  static i64 bytes_for_row(const Select& op) {
    const i64 kept = op.selected.width + (op.candidates == Candidates::Choose ? op.blocks.width : 0);
    return 2 * kept * sizeof(Scored) + op.head_weights.width * op.keys.width / kBlock * sizeof(InputBlock) +
           512;
  }

  void offer(i32 entry) {
    indices_[waiting_++] = entry;
    if (waiting_ == kPanelRows) score_panel();
  }

  void finish() {
    if (waiting_ > 0) score_panel();
    for (i64 row = 0; row < rows_; ++row) {
      Query& query = queries_[row];
      query.entries.write(op_.selected.row<i32>(first_row_ + row));
      if (!choosing_) continue;
      if (query.visible > 0) {
        query.raise_block({kInfinity, static_cast<i32>((query.visible - 1) / op_.block_entries)});
        query.candidates.add(query.open_block);
      }
      query.candidates.write(op_.blocks.row<i32>(first_row_ + row));
    }
  }

 private:
  void score_panel() {
    const PanelRows keys(waiting_, [&](i64 i) { return pages_.entry(indices_[i]); });
    const Sums dots{dots_, kPanelRows, heads_, kPanelRows, false};
    ReadAhead nothing;
    packed_ ? unpack_index_keys(block_panel_, keys, width_)
            : unpack_floats(float_panel_, keys, Type::F32, 0, width_, nothing);
    for (i64 row = 0; row < rows_; ++row) {
      Query& query = queries_[row];
      if (indices_[0] >= query.visible) continue;
      if (packed_) {
        multiply_blocks(dots, query.blocks, width_ / kBlock, block_panel_, width_ / kBlock, Coding::Centred,
                        nothing);
      } else {
        const Factors heads{op_.queries.row((first_row_ + row) * heads_),
                            op_.queries.stride / i64{sizeof(float)}};
        multiply_floats(dots, heads, float_panel_, kPanelRows, width_);
      }
      const float* head_weights = op_.head_weights.row(first_row_ + row);
      Floats scores[kPanelVectors] = {};
      for (i64 head = 0; head < heads_; ++head) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const Floats dot = load<Floats>(dots_ + head * kPanelRows + v * kLanes);
          scores[v] = fma(splat(head_weights[head]), greater(dot, Floats{}), scores[v]);
        }
      }
      UNROLL for (int v = 0; v < kPanelVectors; ++v) keep_best(query, scores[v], v * kLanes);
    }
    waiting_ = 0;
  }

  INLINE void keep_best(Query& query, Floats scores, int first) {
    const float lowest =
        choosing_ ? lesser(query.entries.threshold, query.candidates.threshold) : query.entries.threshold;
    for (u32 lanes = lanes_above(scores, splat(lowest)); lanes != 0; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      if (first + lane >= waiting_ || indices_[first + lane] >= query.visible) return;
      const Scored entry{scores[lane], indices_[first + lane]};
      if (entry.score > query.entries.threshold) query.entries.add(entry);
      if (choosing_ && entry.score > query.candidates.threshold) {
        query.raise_block({entry.score, entry.index / static_cast<i32>(op_.block_entries)});
      }
    }
  }

  const Select& op_;
  const SequencePages pages_;
  const i64 first_row_, rows_, heads_, width_;
  const bool packed_, choosing_;
  Query* const queries_;
  WeightBlock* const block_panel_;
  float* const float_panel_;
  float* const dots_;
  i32 indices_[kPanelRows];
  int waiting_ = 0;
};

void select_rows(const Select& op, i64 first_row, i64 rows, Scratch scratch) {
  i64 end = 0;
  for (i64 row = first_row; row < first_row + rows; ++row) end = greater<i64>(end, int_at(op.visible, row));
  Scorer scorer(op, first_row, rows, scratch);
  if (op.candidates == Candidates::Restrict) {
    const i32* blocks = op.blocks.row<i32>(first_row);
    for (i64 i = 0; i < op.blocks.width && blocks[i] >= 0; ++i) {
      const i64 first = blocks[i] * op.block_entries;
      for (i64 entry = first; entry < lesser(first + op.block_entries, end); ++entry) scorer.offer(entry);
    }
  } else {
    for (i64 entry = 0; entry < end; ++entry) scorer.offer(entry);
  }
  scorer.finish();
}

}  // namespace

void select(const Select& op, const Context& context) {
  const i64 rows = op.selected.rows;
  // Restricted rows each have their own keys. Half of a thread's scratch is left for the panel.
  const i64 most =
      op.candidates == Candidates::Restrict ? 1 : context.own(0).room_for(2 * Scorer::bytes_for_row(op));
  const i64 step = greater<i64>(1, lesser(lesser(most, kTaskRows), rows / (2 * context.pool.threads())));
  context.for_tasks(ceil_div(rows, step), [&](i64 task, Scratch scratch) {
    for_sequences(op.keys, task * step, lesser((task + 1) * step, rows),
                  [&](i64 first, i64 count) { select_rows(op, first, count, scratch); });
  });
}

}  // namespace haloq::cpu::HALOQ_ISA
