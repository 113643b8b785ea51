// Each eight values are a point of a grid of -1, 0 and 1, moved up or down by an eighth. Codes count eighths.
#pragma once

#include "descriptor.h"
#include "grids/iq1.h"

namespace haloq::formats {

// `down` is 0 or 1.
template <class Reader, class Word>
HALOQ_DECODER void read_iq1_point(Word* codes, const Reader& block, Word index, Word down) {
  block.template point<Iq1Grid>(index, codes);
  HALOQ_UNROLLED for (int half = 0; half < 2; ++half) codes[half] =
      centred(codes[half] + (down ^ 1) * (2 * kEachByte), 9);
}

// F16 scale, the low bytes of 32 indices, then 16 bits for each 32 values: four indices' high three bits, a
// 3-bit scale and the direction.
struct IQ1_S : Blocks<256, 50, 2, 32, 9> {
  using Grid = Iq1Grid;

  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int run) {
    RunOf<Reader> out{};
    const auto low = block.word(2 + 4 * run), rest = block.pair(34 + 2 * run);
    out.scale[0] = out.scale[1] = half_at(block, 0) * 0.125f * block.number((rest >> 11 & 14) + 1);
    HALOQ_UNROLLED for (int i = 0; i < 4; ++i) {
      read_iq1_point(out.codes + 2 * i, block, (low >> 8 * i & 255) | (rest >> 3 * i & 7) << 8, rest >> 15);
    }
    return out;
  }
};

// The low bytes of 32 indices, a nibble for each with its high three bits and its direction, then 16 bits for
// each 64 values: four 3-bit scales and a quarter of the block's F16 scale.
struct IQ1_M : Blocks<256, 56, 0, 16, 9> {
  using Grid = Iq1Grid;

  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int run) {
    RunOf<Reader> out{};
    const auto quarters = (block.word(48) >> 12 & 0x000f000f) | (block.word(52) >> 4 & 0x0f000f00);
    const auto scale = block.from_half((quarters | quarters >> 12) & 0xffff) * 0.125f;
    const auto factors = block.pair(48 + run / 2 * 2) >> run % 2 * 6;
    HALOQ_UNROLLED for (int half = 0; half < 2; ++half) out.scale[half] =
        scale * block.number(2 * (factors >> 3 * half & 7) + 1);
    const auto low = block.word(4 * run), rest = block.pair(32 + 2 * run);
    HALOQ_UNROLLED for (int i = 0; i < 4; ++i) {
      const auto own = rest >> 4 * i;
      read_iq1_point(out.codes + 2 * i, block, (low >> 8 * i & 255) | (own & 7) << 8, own >> 3 & 1);
    }
    return out;
  }
};

}  // namespace haloq::formats
