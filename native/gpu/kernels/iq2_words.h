// What the unpackers of IQ2_XXS look up.
#pragma once

#include "common.h"

namespace haloq::gpu {

// Seven sign bits, and an eighth that makes their count even.
constexpr u32 iq2_signs(u32 seven) { return seven | (__builtin_popcount(seven) & 1) << 7; }

// Eight F16 values an entry: the grid's 256 runs divided by 8, then the 128 patterns of signs.
struct alignas(16) Iq2Words {
  u32 words[256 + 128][4];
};

constexpr Iq2Words iq2_words() {
  constexpr u32 eighths[3] = {0x3c00, 0x4240, 0x4560};
  Iq2Words table{};
  for (u32 i = 0; i < 8; ++i) {
    const u32 shift = i % 2 * 16;
    for (u32 j = 0; j < 256; ++j)
      table.words[j][i / 2] |= eighths[formats::Iq2XxsGrid::kPoints[j] >> 2 * i & 3] << shift;
    for (u32 j = 0; j < 128; ++j) table.words[256 + j][i / 2] |= (iq2_signs(j) >> i & 1) << (15 + shift);
  }
  return table;
}

TABLE Iq2Words kIq2Words = iq2_words();

}  // namespace haloq::gpu
