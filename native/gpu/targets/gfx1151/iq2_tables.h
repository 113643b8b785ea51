// IQ2_XXS in shared memory: a point and its signs are two look-ups.
#pragma once

#include "../../kernels/iq2_words.h"

namespace haloq::gpu {

template <u32 copies>
struct Iq2Tables {
  u32x4 entries[256 + 128];

  DEVICE void fill(u32 threads) {
    for (u32 i = thread(); i < 256 + 128; i += threads) entries[i] = load<u32x4>(kIq2Words.words[i]);
  }

  DEVICE u32x4 signed_point(u32x2 codes, u32 piece) const {
    return entries[codes[0] >> 8 * piece & 255] | entries[256 + (codes[1] >> 7 * piece & 127)];
  }
};

}  // namespace haloq::gpu
