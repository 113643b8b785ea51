// Each eight magnitudes are a point of a grid. A 4-bit scale s stands for (2s + 1) / 8.
#pragma once

#include "descriptor.h"
#include "grids/iq2.h"

namespace haloq::formats {

// F16 scale, then for each 32 values four indices, and a word with 28 sign bits and a 4-bit scale.
struct IQ2_XXS : Blocks<256, 66, 2, 32, 43> {
  using Grid = Iq2XxsGrid;

  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int run) {
    RunOf<Reader> out{};
    const auto indices = block.word(2 + 8 * run), rest = block.word(6 + 8 * run);
    out.scale[0] = out.scale[1] = half_at(block, 0) * 0.125f * block.number(rest >> 27 | 1);
    HALOQ_UNROLLED for (int i = 0; i < 4; ++i)
        block.template point<Grid>(indices >> 8 * i & 255, out.codes + 2 * i);
    apply_signs(block, out.codes, signs_of_sevens(rest));
    return out;
  }
};

// The scales of a run's halves, from the nibbles of a byte.
template <class Reader>
HALOQ_DECODER void read_iq2_scales(RunOf<Reader>& out, const Reader& block, int at) {
  HALOQ_UNROLLED for (int half = 0; half < 2; ++half) {
    out.scale[half] = half_at(block, 0) * 0.125f * block.number(2 * (block.byte(at) >> 4 * half & 15) + 1);
  }
}

// F16 scale, a 9-bit index and seven sign bits for each eight values, a 4-bit scale for each 16.
struct IQ2_XS : Blocks<256, 74, 2, 16, 43> {
  using Grid = Iq2XsGrid;

  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int run) {
    RunOf<Reader> out{};
    read_iq2_scales(out, block, 66 + run);
    typename Reader::Word sevens{};
    HALOQ_UNROLLED for (int i = 0; i < 4; ++i) {
      const auto entry = block.word(2 + 8 * run + i / 2 * 4) >> i % 2 * 16;
      block.template point<Grid>(entry & 511, out.codes + 2 * i);
      sevens |= (entry >> 9 & 127) << 8 * i;
    }
    apply_signs(block, out.codes, with_parity(sevens));
    return out;
  }
};

// F16 scale, the low bytes of 32 indices, 256 sign bits, the indices' high two bits, a 4-bit scale for each
// 16 values.
struct IQ2_S : Blocks<256, 82, 2, 16, 43> {
  using Grid = Iq2SGrid;

  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int run) {
    RunOf<Reader> out{};
    read_iq2_scales(out, block, 74 + run);
    const auto low = block.word(2 + 4 * run), high = block.byte(66 + run);
    HALOQ_UNROLLED for (int i = 0; i < 4; ++i) {
      block.template point<Grid>((low >> 8 * i & 255) | (high << (8 - 2 * i) & 0x300), out.codes + 2 * i);
    }
    apply_signs(block, out.codes, block.word(34 + 4 * run));
    return out;
  }
};

}  // namespace haloq::formats
