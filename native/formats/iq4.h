// Nibbles that choose among 16 unevenly spaced levels.
#pragma once

#include "descriptor.h"

namespace haloq::formats {

struct Iq4Levels {
  static constexpr i8 kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  113};
};

// F16 scale, 16 bytes of nibbles.
struct IQ4_NL : Blocks<32, 18, 2, 32, 127> {
  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int) {
    RunOf<Reader> out{};
    out.scale[0] = out.scale[1] = half_at(block, 0);
    HALOQ_UNROLLED for (int i = 0; i < 8; ++i) out.codes[i] =
        block.template levels<Iq4Levels>(nibbles_at(block, 2, i));
    return out;
  }
};

// F16 scale, the high two bits of eight 6-bit scales, their low four, 128 bytes of nibbles.
struct IQ4_XS : Blocks<256, 136, 0, 32, 127> {
  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int run) {
    RunOf<Reader> out{};
    const auto factor = (block.word(4) >> 4 * run & 15) | (block.pair(2) >> 2 * run & 3) << 4;
    out.scale[0] = out.scale[1] = half_at(block, 0) * block.number(factor - 32);
    HALOQ_UNROLLED for (int i = 0; i < 8; ++i) out.codes[i] =
        block.template levels<Iq4Levels>(nibbles_at(block, 8 + 16 * run, i));
    return out;
  }
};

}  // namespace haloq::formats
