// The build has no library of functions for NVIDIA.
#pragma once

#include <machine.h>

namespace haloq::gpu {

// The power of two, mended for the rounding of its exponent.
DEVICE float exp(float x) {
  constexpr float kHigh = 1.44269502f, kLow = 1.92596303e-8f;  // 1 / ln 2
  const float within = __builtin_fminf(__builtin_fmaxf(x, -128), 128);
  const float lost = __builtin_fmaf(within, kLow, __builtin_fmaf(within, kHigh, -(within * kHigh)));
  return fast_exp2(x * kHigh) * __builtin_fmaf(lost, 0.693147181f, 1);
}

// Of a positive, normal number: 2 artanh((m - 1) / (m + 1)), for a mantissa m within a factor sqrt(2) of 1.
DEVICE float log(float x) {
  const i32 bits = __builtin_bit_cast(i32, x), exponent = (bits - 0x3f3504f3) >> 23;
  const float mantissa = __builtin_bit_cast(float, bits - exponent * (1 << 23));
  const float s = (mantissa - 1) / (mantissa + 1), square = s * s;
  float series = 2.f / 9;
  UNROLL for (i32 odd = 7; odd > 0; odd -= 2) series = __builtin_fmaf(series, square, 2.f / odd);
  return __builtin_fmaf(exponent, 0.693147181f, series * s);
}

}  // namespace haloq::gpu
