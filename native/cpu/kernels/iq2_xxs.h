// Expands IQ2_XXS, the format of most of a DeepSeek model's bytes, to centred codes. For x86 only.
#pragma once

#include "cpu/kernels/panels.h"

namespace haloq::cpu::HALOQ_ISA {

using formats::Iq2XxsGrid;

template <class T, int kSize>
struct alignas(64) Table {
  T at[kSize];

  template <class Entry>
  constexpr explicit Table(const Entry& entry) : at{} {
    for (int i = 0; i < kSize; ++i) at[i] = static_cast<T>(entry(i));
  }
};

#if defined(HALOQ_VNNI)

// Seven stored sign bits, and an eighth that makes their number even.
constexpr u8 with_parity(int signs) { return signs | __builtin_parity(signs) << 7; }

// All the tables fit in registers, so a block of 16 rows takes about 50 instructions and no load.
INLINE void expand_iq2_xxs(WeightBlock& block, Words indices, Words signs_and_scale) {
  static constexpr Table<u8, 512> kGridHalves(
      [](int i) { return Iq2XxsGrid::kPoints[i % 256] >> i / 256 * 8; });
  static constexpr Table<u8, 128> kSigns(with_parity);
  static constexpr Table<u8, 128> kCodes(
      [](int i) { return 64 + (i < 64 ? 1 : -1) * Iq2XxsGrid::kLevels[i % 4 % 3]; });
  const auto table = [](const u8* at, int part) { return load<__m512i>(at + 64 * part); };
  // Bit positions for the four bytes of each lane. Two lanes share 64 bits.
  const auto bits = [](u64 first, u64 step) {
    const u64 lane = first * 0x01010101 + step * 0x03020100;
    return _mm512_set1_epi64(lane | (lane + 0x20202020) << 32);
  };

  const __m512i index = __m512i(indices);
  const __mmask64 upper = _mm512_movepi8_mask(index);
  const __m512i signs = _mm512_permutex2var_epi8(
      table(kSigns.at, 0), _mm512_multishift_epi64_epi8(bits(0, 7), __m512i(signs_and_scale)),
      table(kSigns.at, 1));
  UNROLL for (int half = 0; half < 2; ++half) {
    const u8* grid = kGridHalves.at + 256 * half;
    const __m512i runs =
        _mm512_mask_blend_epi8(upper, _mm512_permutex2var_epi8(table(grid, 0), index, table(grid, 1)),
                               _mm512_permutex2var_epi8(table(grid, 2), index, table(grid, 3)));
    UNROLL for (int run = 0; run < 4; ++run) {
      const __m512i magnitudes = _mm512_multishift_epi64_epi8(bits(8 * run, 2), runs);
      const __mmask64 negative = _mm512_bitshuffle_epi64_mask(signs, bits(8 * run + 4 * half, 1));
      block.codes[2 * run + half] =
          Words(_mm512_mask_permutexvar_epi8(_mm512_permutexvar_epi8(magnitudes, table(kCodes.at, 0)),
                                             negative, magnitudes, table(kCodes.at, 1)));
    }
  }
}

#elif defined(HALOQ_AVX512)

// The grid is looked up in registers, 16 bits at a time.
INLINE void expand_iq2_xxs(WeightBlock& block, Words indices, Words signs_and_scale) {
  // By a nibble in which one of the two pairs of bits is zero.
  static constexpr Table<u8, 64> kCodes([](int i) { return 64 + Iq2XxsGrid::kLevels[(i | i >> 2) % 4 % 3]; });
  const auto repeated = [](__m512i words, int byte) {
    return _mm512_shuffle_epi8(words, __m512i((lane_numbers() % 4 * 4 + byte) * 0x01010101));
  };
  const __m512i signs = __m512i(formats::signs_of_sevens(signs_and_scale));
  UNROLL for (int odd = 0; odd < 2; ++odd) {
    const __m512i index = __m512i(indices >> 8 * odd);
    const auto quarter = [&](int first) {
      return _mm512_permutex2var_epi16(load<__m512i>(Iq2XxsGrid::kPoints + first), index,
                                       load<__m512i>(Iq2XxsGrid::kPoints + first + 32));
    };
    const __mmask32 bit_6 = _mm512_test_epi16_mask(index, _mm512_set1_epi16(64));
    const __m512i runs = _mm512_mask_blend_epi16(_mm512_test_epi16_mask(index, _mm512_set1_epi16(128)),
                                                 _mm512_mask_blend_epi16(bit_6, quarter(0), quarter(64)),
                                                 _mm512_mask_blend_epi16(bit_6, quarter(128), quarter(192)));
    UNROLL for (int byte = 0; byte < 4; ++byte) {
      const int run = byte / 2 * 2 + odd, half = byte % 2;
      const __m512i pairs = _mm512_srlv_epi16(repeated(runs, byte), _mm512_set1_epi32(4 << 16));
      const __m512i codes = _mm512_shuffle_epi8(load<__m512i>(kCodes.at), __m512i(Words(pairs) & 0x0c030c03));
      const __mmask64 negative =
          _mm512_test_epi8_mask(repeated(signs, run), _mm512_set1_epi32(0x08040201u << 4 * half));
      block.codes[2 * run + half] =
          Words(_mm512_mask_sub_epi8(codes, negative, _mm512_set1_epi8(-128), codes));
    }
  }
}

#else

// Magnitudes are looked up row by row.
INLINE void expand_iq2_xxs(WeightBlock& block, Words indices, Words signs_and_scale) {
  const Words signs = formats::signs_of_sevens(signs_and_scale);
  UNROLL for (int run = 0; run < 4; ++run) {
    Words halves[2];
    look_up_pairs(
        formats::kExpanded<Iq2XxsGrid>.words[0], [&](int lane) { return indices[lane] >> 8 * run & 255; },
        halves);
    const Words own_signs = shuffle_bytes(signs, Words(lane_numbers() % 4 * 4 + run) * kEachByte);
    UNROLL for (int half = 0; half < 2; ++half) {
      const Words codes = negate_bytes(halves[half], own_signs, 0x08040201u << 4 * half);
      block.codes[2 * run + half] = Words(_mm256_add_epi8(__m256i(codes), _mm256_set1_epi8(64)));
    }
  }
}

#endif

}  // namespace haloq::cpu::HALOQ_ISA
