// Blocks of 256 evenly spaced codes, in which a small integer scales each 16 or 32.
#pragma once

#include "descriptor.h"

namespace haloq::formats {

// 16 bytes with a 4-bit scale and minimum for each 16 values, 64 bytes of 2-bit codes, F16 scale, F16
// minimum.
struct Q2_K : Blocks<256, 84, 0, 16, 3, true> {
  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int run) {
    RunOf<Reader> out{};
    HALOQ_UNROLLED for (int half = 0; half < 2; ++half) {
      const auto factors = block.pair(2 * run) >> 8 * half;
      out.scale[half] = half_at(block, 80) * block.number(factors & 15);
      out.minimum[half] = half_at(block, 82) * block.number(factors >> 4 & 15);
    }
    HALOQ_UNROLLED for (int i = 0; i < 8; ++i) out.codes[i] =
        fields(block.word(16 + run / 4 * 32 + 4 * i), run % 4 * 2, 2);
    return out;
  }
};

// 32 bytes with the codes' third bits, 64 with their low two, a 6-bit scale for each 16 values in 12 bytes,
// F16 scale.
struct Q3_K : Blocks<256, 110, 0, 16, 4> {
  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int run) {
    RunOf<Reader> out{};
    const auto low = block.pair(96 + run % 4 * 2) >> run / 4 * 4;
    const auto high = block.pair(104 + run % 2 * 2) >> run / 2 * 2;
    HALOQ_UNROLLED for (int half = 0; half < 2; ++half) {
      const auto factor = (low >> 8 * half & 15) | (high >> 8 * half & 3) << 4;
      out.scale[half] = half_at(block, 108) * block.number(factor - 32);
    }
    HALOQ_UNROLLED for (int i = 0; i < 8; ++i) {
      const auto codes = fields(block.word(32 + run / 4 * 32 + 4 * i), run % 4 * 2, 2);
      out.codes[i] = centred(codes | fields(block.word(4 * i), run, 1) << 2, 4);
    }
    return out;
  }
};

// F16 scale, F16 minimum, a 6-bit scale and minimum for each 32 values in 12 bytes, perhaps 32 bytes with the
// codes' fifth bits, then 128 bytes of nibbles.
template <int bits>
struct Affine : Blocks<256, 16 + 32 * bits, 0, 32, (1 << bits) - 1, true> {
  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int run) {
    RunOf<Reader> out{};
    const int shift = run % 4 * 8;
    const auto first = block.word(4) >> shift, second = block.word(8) >> shift,
               third = block.word(12) >> shift;
    const auto scale = run < 4 ? first & 63 : (third & 15) | (first >> 2 & 48);
    const auto minimum = run < 4 ? second & 63 : (third >> 4 & 15) | (second >> 2 & 48);
    out.scale[0] = out.scale[1] = half_at(block, 0) * block.number(scale);
    out.minimum[0] = out.minimum[1] = half_at(block, 2) * block.number(minimum);
    HALOQ_UNROLLED for (int i = 0; i < 8; ++i) {
      out.codes[i] = fields(block.word(Affine::kBytes - 128 + run / 2 * 32 + 4 * i), run % 2 * 4, 4);
      if constexpr (bits == 5) out.codes[i] |= fields(block.word(16 + 4 * i), run, 1) << 4;
    }
    return out;
  }
};

using Q4_K = Affine<4>;
using Q5_K = Affine<5>;

// 128 bytes with the codes' low four bits, 64 with their high two, a signed scale for each 16 values, F16
// scale.
struct Q6_K : Blocks<256, 210, 0, 16, 32> {
  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int run) {
    RunOf<Reader> out{};
    HALOQ_UNROLLED for (int half = 0; half < 2; ++half) {
      const auto factor = block.pair(192 + 2 * run) >> 8 * half & 255;
      out.scale[half] = half_at(block, 208) * block.number((factor ^ 128) - 128);
    }
    HALOQ_UNROLLED for (int i = 0; i < 8; ++i) {
      const auto low = fields(block.word(run / 4 * 64 + run % 2 * 32 + 4 * i), run % 4 / 2 * 4, 4);
      out.codes[i] = centred(low | fields(block.word(128 + run / 4 * 32 + 4 * i), run % 4 * 2, 2) << 4, 32);
    }
    return out;
  }
};

}  // namespace haloq::formats
