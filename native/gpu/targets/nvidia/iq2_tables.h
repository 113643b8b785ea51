// IQ2_XXS in shared memory. Look-ups are what limits it, so the points have copies and the signs are
// computed.
#pragma once

#include "../../kernels/iq2_words.h"

namespace haloq::gpu {

template <u32 copies>
struct Iq2Tables {
  u32x4 points[256][copies];

  DEVICE void fill(u32 threads) {
    UNROLL for (u32 first = 0; first < 256 * copies; first += threads) {
      const u32 i = first + thread();
      if (i < 256 * copies)
        points[i / copies][i % copies] = load_aligned<u32x4, 16>(kIq2Words.words[i / copies]);
    }
  }

  DEVICE u32x4 signed_point(u32x2 codes, u32 piece) const {
    u32x4 out = look_up(&points[0][lane() % copies], codes[0], 16 * copies << 8 * piece);
    // A product moves two of the seven bits to the signs of a word. The last sign is their parity.
    const u32 shift = piece % 2 * 7, seven = codes[1] >> piece / 2 * 14 & 127 << shift;
    UNROLL for (u32 i = 0; i < 3; ++i) out[i] =
        or_masked<0x80008000>(out[i], seven * (0x40008000u >> (2 * i + shift)));
    out[3] = or_masked<0x80008000>(out[3], seven * (0x200 >> shift) + (__builtin_popcount(seven) << 31));
    return out;
  }
};

}  // namespace haloq::gpu
