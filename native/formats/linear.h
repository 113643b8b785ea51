// Blocks of 32 evenly spaced codes.
#pragma once

#include "descriptor.h"

namespace haloq::formats {

// F16 scale, 32 signed bytes.
struct Q8_0 : Blocks<32, 34, 2, 32, 128> {
  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int) {
    RunOf<Reader> out{};
    out.scale[0] = out.scale[1] = half_at(block, 0);
    HALOQ_UNROLLED for (int i = 0; i < 8; ++i) out.codes[i] = block.word(2 + 4 * i);
    return out;
  }
};

// F16 scale, perhaps an F16 offset, perhaps a word with each code's fifth bit, then 16 bytes of nibbles.
template <int bits, bool has_offset>
struct Linear : Blocks<32, 2 + 2 * has_offset + 4 * bits, has_offset ? 0 : 2, 32,
                       has_offset ? (1 << bits) - 1 : 1 << (bits - 1), has_offset> {
  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int) {
    RunOf<Reader> out{};
    out.scale[0] = out.scale[1] = half_at(block, 0);
    if constexpr (has_offset) out.minimum[0] = out.minimum[1] = -half_at(block, 2);
    HALOQ_UNROLLED for (int i = 0; i < 8; ++i) {
      auto codes = nibbles_at(block, Linear::kBytes - 16, i);
      if constexpr (bits == 5) codes |= spread_bits(block.word(Linear::kBytes - 20) >> 4 * i) << 4;
      out.codes[i] = has_offset ? codes : centred(codes, Linear::kLargestCode);
    }
    return out;
  }
};

using Q4_0 = Linear<4, false>;
using Q4_1 = Linear<4, true>;
using Q5_0 = Linear<5, false>;
using Q5_1 = Linear<5, true>;

}  // namespace haloq::formats
