// Attention as a running weighted mean, in its fast and exact forms.
#pragma once

#include "halves.h"

namespace haloq::gpu {

// Sixteen queries in a wave, sixteen entries at a time. Lanes l and l + 16 serve query l. A tile of which a
// query sees nothing leaves its bits alone, so it does not matter which other queries share the wave.
template <u32 largest_chunks>
class TiledMean {
 public:
  // A sink is an entry with no value. Without one, pass minus infinity.
  DEVICE TiledMean(u32 chunks, float sink) : chunks_(chunks), largest_(sink), total_(lane() < 16 ? 1 : 0) {}

  // `scores` are those of the entries from first_sum() on, of which the query sees the tile's first
  // `visible`. values(c) gives, for column 16 * c + operand_row(), the 16 entries.
  template <class Values>
  DEVICE void add(f32x8 scores, i32 visible, Values values) {
    float largest = largest_;
    UNROLL for (i32 i = 0; i < 8; ++i) {
      scores[i] = i < visible - i32(first_sum()) ? scores[i] : -kInfinity;
      largest = max(largest, scores[i]);
    }
    largest = max(largest, from_lane_xor<16>(largest));
    if (largest > largest_) {
      const float factor = weight(largest_ - largest);
      total_ *= factor;
      UNROLL for (u32 c = 0; c < largest_chunks; ++c) sums_[c] *= factor;
      largest_ = largest;
    }
    u32x4 own, other;
    UNROLL for (i32 i = 0; i < 4; ++i) {
      const float first = weight(scores[2 * i] - largest), second = weight(scores[2 * i + 1] - largest);
      total_ += first + second;
      own[i] = to_halves(first, second);
      other[i] = from_lane_xor<16>(u32(own[i]));
    }
    const Halves weights = lane() < 16 ? join(own, other) : join(other, own);
    UNROLL for (u32 c = 0; c < largest_chunks; ++c) {
      if (c < chunks_) sums_[c] = wmma(values(c), weights, sums_[c]);
    }
  }

  DEVICE void write(float* out, bool present) const {
    const float factor = 1 / (total_ + from_lane_xor<16>(total_));
    UNROLL for (u32 c = 0; c < largest_chunks; ++c) {
      if (present && c < chunks_) store(out + 16 * c + first_sum(), sums_[c] * factor);
    }
  }

 private:
  DEVICE static float weight(float below) { return fast_exp2(below * 1.44269504f); }

  const u32 chunks_;
  float largest_, total_;
  f32x8 sums_[largest_chunks] = {};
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
