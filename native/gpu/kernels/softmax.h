// Attention as a running weighted mean, in its fast and exact forms.
//
// The fast form is made of a target's fragments. `multiply` adds the products of 16 `Rows` with 16 `Columns`
// to eight sums in each lane. A lane serves kLaneRows of the rows: its r-th is lane_row(r). Its sum i belongs
// to its row_of_sum(i), and to column_of_sum(i).
#pragma once

#include <fragments.h>

namespace haloq::gpu {

constexpr float kLog2E = 1.44269504f;

// One value for each of a lane's rows.
template <class T>
using PerRow = T[kLaneRows];

DEVICE f32x8 for_each_sum(const PerRow<float>& values) {
  f32x8 out;
  UNROLL for (u32 i = 0; i < 8; ++i) out[i] = values[row_of_sum(i)];
  return out;
}

// Sixteen queries in a wave, some fragments of 16 entries at a time. Entries of which a query sees none leave
// its bits alone, so it does not matter which other queries share the wave. Scores are logarithms to base 2.
template <u32 chunks>
struct TiledMean {
  PerRow<float> largest, total;
  f32x8 sums[chunks] = {};

  // A sink is an entry with no value. Without one, give minus infinity.
  template <class Sink>
  DEVICE explicit TiledMean(Sink sink_of_row) {
    UNROLL for (u32 r = 0; r < kLaneRows; ++r) {
      largest[r] = max(sink_of_row(r), -1e30f);
      total[r] = column_of_sum(0) == 0;
    }
  }

  template <u32 fragments>
  DEVICE static void hide(f32x8 (&scores)[fragments], const PerRow<i32>& visible) {
    UNROLL for (u32 f = 0; f < fragments; ++f) {
      UNROLL for (u32 i = 0; i < 8; ++i) {
        if (i32(16 * f + column_of_sum(i)) >= visible[row_of_sum(i)]) scores[f][i] = -kInfinity;
      }
    }
  }

  // values(f, c) gives columns 16 * c and on, as deep as fragment f has entries. Chunks from `used` on are
  // idle.
  template <u32 fragments, class Values>
  DEVICE void add(const f32x8 (&scores)[fragments], u32 used, Values values) {
    raise_largest(scores);
    UNROLL for (u32 f = 0; f < fragments; ++f) {
      f32x8 weights = scores[f] - for_each_sum(largest);
      UNROLL for (u32 i = 0; i < 8; ++i) total[row_of_sum(i)] += weights[i] = fast_exp2(weights[i]);
      const Rows rows = sums_as_rows(weights);
      UNROLL for (u32 c = 0; c < chunks; ++c) {
        if (c < used) sums[c] = multiply(rows, values(f, c), sums[c]);
      }
    }
  }

  // After it, `total` is that of the whole row.
  DEVICE void finish() {
    UNROLL for (float& own : total) own = across_row(own, [](float a, float b) { return a + b; });
  }

 private:
  template <u32 fragments>
  DEVICE void raise_largest(const f32x8 (&scores)[fragments]) {
    PerRow<float> found, factors;
    bool raised = false;
    UNROLL for (u32 r = 0; r < kLaneRows; ++r) found[r] = largest[r];
    UNROLL for (const f32x8& fragment : scores) {
      UNROLL for (u32 i = 0; i < 8; ++i) found[row_of_sum(i)] = max(found[row_of_sum(i)], fragment[i]);
    }
    UNROLL for (u32 r = 0; r < kLaneRows; ++r) {
      found[r] = across_row(found[r], [](float a, float b) { return max(a, b); });
      raised |= found[r] > largest[r];
    }
    if (!raised) return;
    UNROLL for (u32 r = 0; r < kLaneRows; ++r) {
      total[r] *= factors[r] = fast_exp2(largest[r] - found[r]);
      largest[r] = found[r];
    }
    UNROLL for (f32x8& chunk : sums) chunk *= for_each_sum(factors);
  }
};

// One query in a wave, one entry at a time, in F32. Each lane has every 32nd column.
class ExactMean {
 public:
  DEVICE ExactMean(const float* query, u32 width, float scale, float sink)
      : query_(query), width_(width), scale_(scale), largest_(sink) {
    for (u32 i = lane(); i < width_; i += 32) sums()[i] = 0;
  }

  template <class Key, class Value>
  DEVICE void add(Key key, Value value) {
    float dot = 0;
    for (u32 i = lane(); i < width_; i += 32) dot += query_[i] * key(i);
    const float score = wave_sum(dot) * scale_, largest = max(largest_, score);
    const float factor = exp(largest_ - largest), weight = exp(score - largest);
    for (u32 i = lane(); i < width_; i += 32) sums()[i] = sums()[i] * factor + weight * value(i);
    total_ = total_ * factor + weight;
    largest_ = largest;
  }

  DEVICE void write(float* out) const {
    for (u32 i = lane(); i < width_; i += 32) out[i] = sums()[i] / total_;
  }

 private:
  DEVICE static float* sums() { return shared<float[kLargestHeadWidth]>(); }

  const float* const query_;
  const u32 width_;
  const float scale_;
  float largest_, total_ = 1;
};

}  // namespace haloq::gpu
