// Attention over keys and values in pages. A page is one tile of a running softmax, so tiles fall at the same
// positions in any batch. For each key head it holds keys [channel][position], then values
// [position][channel].
#include <algorithm>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/pages.h"
#include "cpu/kernels/tiles.h"

namespace haloq::cpu::HALOQ_ISA {
namespace {

// The queries that share one reading of a page.
constexpr i64 kTaskQueries = 96;

INLINE void convert(float* to, Floats value) { store(to, value); }
INLINE void convert(u16* to, Floats value) {
  store(to, to_halves(greater(lesser(value, splat(65504.0f)), splat(-65504.0f))));
}

template <class T>
T* head_keys(const SequencePages& pages, i64 page, i64 head, i64 width) {
  return static_cast<T*>(static_cast<void*>(pages.page(page))) + head * 2 * kKeyTile * width;
}

template <class T>
void store_head(const StoreKeys& op, i64 row, i64 head) {
  const i64 width = op.head_width, position = int_at(op.positions, row), slot = position % kKeyTile;
  T* keys = head_keys<T>(SequencePages(op.cache, row), position / kKeyTile, head, width);
  for (i64 i = 0; i < width; i += kLanes) {
    T key[kLanes];
    convert(key, load<Floats>(op.keys.row(row) + head * width + i));
    for (int lane = 0; lane < kLanes; ++lane) keys[(i + lane) * kKeyTile + slot] = key[lane];
    convert(keys + (kKeyTile + slot) * width + i, load<Floats>(op.values.row(row) + head * width + i));
  }
}

struct RunningSoftmax {
  Sum weights;
  float peak = -kInfinity;
  i64 visible;

  // Turns a tile's scores into weights, and brings `out` to their scale. A tile that the query cannot see
  // multiplies by exactly 1 and adds exactly 0.
  INLINE void take(float* scores, i64 first, float* out, i64 width) {
    Floats tile[kKeyTile / kLanes], best = splat(peak);
    const i32 count = lesser(visible - first, kKeyTile);
    UNROLL for (int i = 0; i < kKeyTile; i += kLanes) {
      tile[i / kLanes] = lane_numbers() < count - i ? load<Floats>(scores + i) : splat(-kInfinity);
      best = greater(best, tile[i / kLanes]);
    }
    if (lanes_above(best, splat(peak))) {
      const float higher = largest(best), shrink = exp(peak - higher);
      for (Floats& part : weights.parts) part *= shrink;
      for (i64 i = 0; i < width; i += kLanes) store(out + i, load<Floats>(out + i) * shrink);
      peak = higher;
    }
    UNROLL for (int i = 0; i < kKeyTile; i += kLanes) {
      const Floats weight = exp(tile[i / kLanes] - peak);
      weights.part_for(i) += weight;
      store(scores + i, weight);
    }
  }
};

// One reading of a page, for the neighbouring rows of a task that hold it.
template <class T>
struct Visit {
  const T* keys = nullptr;  // none after the last visit
  i64 first = 0;            // the page's first position
  i64 from = 0, to = 0;
};

// Some rows, and the query heads that share one key head.
struct Task {
  const Attention& op;
  const i32* rows;
  i64 count;
  i64 head;

  template <class T>
  const T* keys(i64 index, i64 first) const {
    if (int_at(op.visible, rows[index]) <= first) return nullptr;
    return head_keys<T>(SequencePages(op.cache, rows[index]), first / kKeyTile, head, op.head_width);
  }

  // All the rows pass one position before any goes on to the next.
  template <class T>
  Visit<T> after(const Visit<T>& last) const {
    Visit<T> visit{nullptr, last.first, last.to};
    for (i64 tried = 0; tried < 2 * count; ++tried, ++visit.from) {
      if (visit.from == count) visit = {nullptr, visit.first + kKeyTile, 0};
      if ((visit.keys = keys<T>(visit.from, visit.first))) break;
    }
    for (visit.to = visit.from + 1; visit.to < count && keys<T>(visit.to, visit.first) == visit.keys;)
      ++visit.to;
    return visit;
  }
};

// `following` is the task that this thread is likely to take next.
template <class T>
void attend(const Task& task, const Task& following, Scratch scratch) {
  const Attention& op = task.op;
  const i64 width = op.head_width, group = 2 * op.out.width / op.cache.width, count = task.count * group;
  float *queries = scratch.take<float>(count * width), *out = scratch.take<float>(count * width);
  float* scores = scratch.take<float>(kFloatTileRows * kKeyTile);
  RunningSoftmax* softmax = scratch.take<RunningSoftmax>(count);
  const auto place = [&](const View& view, i64 query) {
    return view.row(task.rows[query / group]) + (task.head * group + query % group) * width;
  };
  for (i64 query = 0; query < count; ++query) {
    const float* source = place(op.queries, query);
    for (i64 i = 0; i < width; i += kLanes)
      store(queries + query * width + i, load<Floats>(source + i) * op.scale);
    softmax[query] = {.weights = {}, .visible = int_at(op.visible, task.rows[query / group])};
  }
  std::memset(out, 0, count * width * sizeof(float));

  for (Visit<T> visit = task.after<T>({}), next; visit.keys; visit = next) {
    next = task.after(visit);
    const u64 coming = reinterpret_cast<u64>(next.keys ? next.keys : following.keys<T>(0, 0));
    const auto multiply = [&](const Sums& sums, const Factors& a, const T* b, i64 b_stride, i64 depth) {
      if constexpr (std::is_same_v<T, u16>) {
        multiply_floats(sums, a, b, b_stride, depth, coming - reinterpret_cast<u64>(visit.keys));
      } else {
        multiply_floats(sums, a, b, b_stride, depth);
      }
    };
    for (i64 query = visit.from * group; query < visit.to * group; query += kFloatTileRows) {
      const i64 height = lesser<i64>(kFloatTileRows, visit.to * group - query);
      i64 seen = 0;
      for (i64 i = 0; i < height; ++i)
        seen = greater(seen, lesser(softmax[query + i].visible - visit.first, kKeyTile));
      multiply({scores, kKeyTile, height, seen, false}, {queries + query * width, width}, visit.keys,
               kKeyTile, width);
      for (i64 i = 0; i < height; ++i) {
        softmax[query + i].take(scores + i * kKeyTile, visit.first, out + (query + i) * width, width);
      }
      multiply({out + query * width, width, height, width, true}, {scores, kKeyTile},
               visit.keys + kKeyTile * width, width, seen);
    }
  }

  for (i64 query = 0; query < count; ++query) {
    const float inverse = 1 / softmax[query].weights.total();
    float* target = place(op.out, query);
    // Adding zero makes a negative zero positive, as one more unseen key would.
    for (i64 i = 0; i < width; i += kLanes)
      store(target + i, load<Floats>(out + query * width + i) * inverse + 0.0f);
  }
}

// Sorted by their page tables, sequences with a common prefix become neighbours.
void order_by_pages(i32* rows, const Attention& op, Scratch scratch) {
  const View& table = op.cache.table;
  i32* sequences = scratch.take<i32>(table.rows);
  for (i32 sequence = 0; sequence < table.rows; ++sequence) sequences[sequence] = sequence;
  std::sort(sequences, sequences + table.rows, [&](i32 a, i32 b) {
    return std::memcmp(table.row<u8>(a), table.row<u8>(b), table.width * sizeof(u8*)) < 0;
  });
  for (i64 i = 0; i < table.rows; ++i) {
    for (i32 row = int_at(op.cache.starts, sequences[i]); row < int_at(op.cache.starts, sequences[i] + 1);
         ++row)
      *rows++ = row;
  }
}

}  // namespace

void store_keys(const StoreKeys& op, const Context& context) {
  // Head by head: neighbouring positions share the keys' cache lines.
  const i64 rows = op.keys.rows;
  context.for_rows(op.keys.width / op.head_width, 8 * rows * op.head_width, [&](i64 head) {
    for (i64 row = 0; row < rows; ++row) {
      op.cache.type == Type::F16 ? store_head<u16>(op, row, head) : store_head<float>(op, row, head);
    }
  });
}

void attention(const Attention& op, const Context& context) {
  const i64 heads = op.cache.width / 2 / op.head_width, group = op.out.width / op.head_width / heads;
  Scratch shared = context.shared();
  i32* rows = shared.take<i32>(op.out.rows);
  order_by_pages(rows, op, shared);
  const i64 step =
      greater<i64>(1, lesser(kTaskQueries / group, op.out.rows * heads / (4 * context.pool.threads())));
  const i64 blocks = ceil_div(op.out.rows, step);
  const auto numbered = [&](i64 task) {
    const i64 first = task % blocks * step;
    return Task{op, rows + first, lesser(step, op.out.rows - first), task / blocks % heads};
  };
  context.for_tasks(heads * blocks, [&](i64 task, Scratch scratch) {
    op.cache.type == Type::F16 ? attend<u16>(numbered(task), numbered(task + 1), scratch)
                               : attend<float>(numbered(task), numbered(task + 1), scratch);
  });
}

}  // namespace haloq::cpu::HALOQ_ISA
