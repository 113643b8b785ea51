// Functions and sums with the same bits on every instruction set.
#pragma once

#include "cpu/kernels/simd.h"

namespace haloq::cpu::HALOQ_ISA {

constexpr float kInfinity = __builtin_inff();
// Adding this leaves a small number, rounded to the nearest integer, in the low bits.
constexpr float kRounder = 0x1.8p23f;

// Calls work(first, count) for each vector of a row; only the last may have fewer than kLanes values.
template <class Work>
INLINE void for_vectors(i64 width, const Work& work) {
  i64 first = 0;
  for (; first + kLanes <= width; first += kLanes) work(first, kLanes);
  if (first < width) work(first, static_cast<int>(width - first));
}

// Within 2 ulp. Exactly 1 at 0, exactly 0 below -87, and constant above 88.
INLINE Floats exp(Floats x) {
  const Floats clamped = lesser(greater(x, splat(-88.0f)), splat(88.0f));
  const Floats shifted = fma(clamped, splat(1.44269504f), splat(kRounder)), power = shifted - kRounder;
  const Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), clamped));
  constexpr float kTaylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f, 1.0f};
  Floats series = splat(1 / 5040.0f);
  UNROLL for (float coefficient : kTaylor) series = fma(series, rest, splat(coefficient));
  return x < -87.0f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}
INLINE float exp(float x) { return exp(splat(x))[0]; }

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

INLINE Floats swiglu(Floats gate, Floats up, float limit) {
  gate = lesser(gate, splat(limit));
  return gate * sigmoid(gate) * greater(lesser(up, splat(limit)), splat(-limit));
}

// A sum in 16 parts: value i of a row always goes to part i % 16.
struct Sum {
  static constexpr int kVectors = 16 / kLanes;
  Floats parts[kVectors] = {};

  INLINE Floats& part_for(i64 first) { return parts[static_cast<u64>(first) / kLanes % kVectors]; }
  INLINE float total() const {
    float values[16];
    std::memcpy(values, parts, sizeof values);
    UNROLL for (int half = 8; half > 0; half /= 2) {
      UNROLL for (int i = 0; i < half; ++i) values[i] += values[i + half];
    }
    return values[0];
  }
};

INLINE float dot(const float* a, const float* b, i64 width) {
  Sum sum;
  for_vectors(width, [&](i64 i, int count) {
    sum.part_for(i) = fma(load_some(a + i, count), load_some(b + i, count), sum.part_for(i));
  });
  return sum.total();
}

// 1 / sqrt(mean(x^2) + epsilon)
INLINE float inverse_rms(const float* x, i64 width, float epsilon) {
  return 1 / __builtin_sqrtf(dot(x, x, width) / width + epsilon);
}

// `out` may be `x`, and `weight` null.
INLINE void normalise_row(float* out, const float* x, const float* weight, i64 width, float epsilon) {
  const float factor = inverse_rms(x, width, epsilon);
  for_vectors(width, [&](i64 i, int count) {
    const Floats normed = load_some(x + i, count) * factor;
    store_some(out + i, weight ? normed * load_some(weight + i, count) : normed, count);
  });
}

INLINE float largest(const float* x, i64 width) {
  Floats best = splat(-kInfinity);
  for_vectors(width, [&](i64 i, int count) {
    best = greater(best, lane_numbers() < count ? load_some(x + i, count) : best);
  });
  return largest(best);
}

}  // namespace haloq::cpu::HALOQ_ISA
