// Attention over keys and values in pages. A page is one tile of a running softmax, so tiles fall at the same
// positions in any batch. For each key head it holds keys [channel][position], then values
// [position][channel].
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/pages.h"
#include "cpu/kernels/tiles.h"

namespace haloq::cpu::HALOQ_ISA {
namespace {

// The queries that share one pass over a sequence's pages.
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

// Rows of one sequence, and the query heads that share one key head.
template <class T>
void attend(const Attention& op, i64 first_row, i64 rows, i64 head, Scratch scratch) {
  const i64 width = op.head_width, group = 2 * op.out.width / op.cache.width, count = rows * group;
  float *queries = scratch.take<float>(count * width), *out = scratch.take<float>(count * width);
  float* scores = scratch.take<float>(kFloatTileRows * kKeyTile);
  RunningSoftmax* softmax = scratch.take<RunningSoftmax>(count);
  const auto place = [&](const View& view, i64 query) {
    return view.row(first_row + query / group) + (head * group + query % group) * width;
  };
  i64 end = 0;
  for (i64 query = 0; query < count; ++query) {
    const float* source = place(op.queries, query);
    for (i64 i = 0; i < width; i += kLanes)
      store(queries + query * width + i, load<Floats>(source + i) * op.scale);
    softmax[query] = {.weights = {}, .visible = int_at(op.visible, first_row + query / group)};
    end = greater(end, softmax[query].visible);
  }
  std::memset(out, 0, count * width * sizeof(float));

  const SequencePages pages(op.cache, first_row);
  // The first page of the task that this thread is likely to take next.
  const T* following =
      head_keys<T>(SequencePages(op.cache, (first_row + rows) % op.out.rows), 0,
                   (head + (first_row + rows) / op.out.rows) % (op.cache.width / 2 / width), width);
  for (i64 first = 0; first < end; first += kKeyTile) {
    const T* keys = head_keys<T>(pages, first / kKeyTile, head, width);
    const T* next =
        first + kKeyTile < end ? head_keys<T>(pages, first / kKeyTile + 1, head, width) : following;
    const auto multiply = [&](const Sums& sums, const Factors& a, const T* b, i64 b_stride, i64 depth) {
      if constexpr (std::is_same_v<T, u16>) {
        multiply_floats(sums, a, b, b_stride, depth,
                        reinterpret_cast<u64>(next) - reinterpret_cast<u64>(keys));
      } else {
        multiply_floats(sums, a, b, b_stride, depth);
      }
    };
    for (i64 query = 0; query < count; query += kFloatTileRows) {
      const i64 height = lesser<i64>(kFloatTileRows, count - query);
      i64 seen = 0;
      for (i64 i = 0; i < height; ++i)
        seen = greater(seen, lesser(softmax[query + i].visible - first, kKeyTile));
      if (seen == 0) continue;
      multiply({scores, kKeyTile, height, seen, false}, {queries + query * width, width}, keys, kKeyTile,
               width);
      for (i64 i = 0; i < height; ++i) {
        softmax[query + i].take(scores + i * kKeyTile, first, out + (query + i) * width, width);
      }
      multiply({out + query * width, width, height, width, true}, {scores, kKeyTile}, keys + kKeyTile * width,
               width, seen);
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
  const i64 rows_of_sequence = ceil_div(op.out.rows, greater<i64>(op.cache.table.rows, 1));
  const i64 step = greater<i64>(1, lesser(kTaskQueries / group, rows_of_sequence));
  const i64 blocks = ceil_div(op.out.rows, step);
  context.for_tasks(heads * blocks, [&](i64 task, Scratch scratch) {
    const i64 head = task / blocks, first = task % blocks * step;
    for_sequences(op.cache, first, lesser(first + step, op.out.rows), [&](i64 row, i64 rows) {
      op.cache.type == Type::F16 ? attend<u16>(op, row, rows, head, scratch)
                                 : attend<float>(op, row, rows, head, scratch);
    });
  });
}

}  // namespace haloq::cpu::HALOQ_ISA
