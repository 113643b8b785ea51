// E2M1 numbers. Codes are twice their value, so that they are whole, and scales are halved.
#pragma once

#include "descriptor.h"

namespace haloq::formats {

struct Fp4Levels {
  static constexpr i8 kLevels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
};

// E8M0 scale, 16 bytes of nibbles.
struct MXFP4 : Blocks<32, 17, 1, 32, 12> {
  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int) {
    RunOf<Reader> out{};
    const auto exponent = block.byte(0);
    out.scale[0] = out.scale[1] = block.from_bits(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    HALOQ_UNROLLED for (int i = 0; i < 8; ++i) out.codes[i] =
        block.template levels<Fp4Levels>(nibbles_at(block, 1, i));
    return out;
  }
};

// An unsigned E4M3 scale for each 16 values, then 8 bytes for each 16: first the low nibbles, then the high.
struct NVFP4 : Blocks<64, 36, 0, 16, 12> {
  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int run) {
    RunOf<Reader> out{};
    HALOQ_UNROLLED for (int half = 0; half < 2; ++half) {
      const auto scale = block.pair(2 * run) >> 8 * half & 255;
      // The format reads E4M3's NaN as zero.
      out.scale[half] = block.from_half(scale == 127 ? 0 : (scale & 127) << 7) * 128.0f;
    }
    HALOQ_UNROLLED for (int i = 0; i < 8; ++i) {
      const auto bytes = block.word(4 + 16 * run + i / 4 * 8 + i % 2 * 4);
      out.codes[i] = block.template levels<Fp4Levels>(fields(bytes, i / 2 % 2 * 4, 4));
    }
    return out;
  }
};

}  // namespace haloq::formats
