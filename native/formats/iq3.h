// Each four magnitudes are a point of a grid.
#pragma once

#include "descriptor.h"
#include "grids/iq3.h"

namespace haloq::formats {

// F16 scale, 64 indices, then for each 32 values a word with 28 sign bits and a 4-bit scale.
struct IQ3_XXS : Blocks<256, 98, 2, 32, 62> {
  using Grid = Iq3XxsGrid;

  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int run) {
    RunOf<Reader> out{};
    const auto rest = block.word(66 + 4 * run);
    out.scale[0] = out.scale[1] = half_at(block, 0) * 0.25f * block.number(rest >> 27 | 1);
    HALOQ_UNROLLED for (int i = 0; i < 8; ++i) {
      block.template point<Grid>(block.word(2 + 8 * run + i / 4 * 4) >> i % 4 * 8 & 255, out.codes + i);
    }
    apply_signs(block, out.codes, signs_of_sevens(rest));
    return out;
  }
};

// F16 scale, the low bytes of 64 indices, their ninth bits, 256 sign bits, a 4-bit scale for each 32 values.
struct IQ3_S : Blocks<256, 110, 2, 32, 15> {
  using Grid = Iq3SGrid;

  template <class Reader>
  static HALOQ_DECODER RunOf<Reader> read(const Reader& block, int run) {
    RunOf<Reader> out{};
    out.scale[0] = out.scale[1] = half_at(block, 0) * block.number(2 * (block.word(106) >> 4 * run & 15) + 1);
    const auto high = block.byte(66 + run);
    HALOQ_UNROLLED for (int i = 0; i < 8; ++i) {
      const auto low = block.word(2 + 8 * run + i / 4 * 4) >> i % 4 * 8 & 255;
      block.template point<Grid>(low | (high << (8 - i) & 256), out.codes + i);
    }
    apply_signs(block, out.codes, block.word(74 + 4 * run));
    return out;
  }
};

}  // namespace haloq::formats
