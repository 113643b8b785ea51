// Expands IQ2_XXS, the format of most of a DeepSeek model's bytes, to centred codes.
#pragma once

#include "cpu/kernels/panels.h"
#include "formats/iq2_grid.h"

namespace haloq::cpu::HALOQ_ISA {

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
  static constexpr Table<u8, 512> kGridHalves([](int i) { return kIq2Grid[i % 256] >> i / 256 * 8; });
  static constexpr Table<u8, 128> kSigns(with_parity);
  static constexpr Table<u8, 128> kCodes(
      [](int i) { return 64 + (i < 64 ? 1 : -1) * kIq2Magnitudes[i % 4 % 3]; });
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

#else

// A byte for each run: its seven stored sign bits, and an eighth that makes their number even.
INLINE Words signs_of_runs(Words signs_and_scale) {
  Words signs{};
  UNROLL for (int run = 0; run < 4; ++run) signs |= signs_and_scale << run & 127 << 8 * run;
  Words parity = signs ^ signs << 4;
  parity ^= parity << 2;
  return signs | ((parity ^ parity << 1) & 0x80808080);
}

#ifdef HALOQ_AVX512

// The grid is looked up in registers, 16 bits at a time.
INLINE void expand_iq2_xxs(WeightBlock& block, Words indices, Words signs_and_scale) {
  // By a nibble in which one of the two pairs of bits is zero.
  static constexpr Table<u8, 64> kCodes([](int i) { return 64 + kIq2Magnitudes[(i | i >> 2) % 4 % 3]; });
  const auto repeated = [](__m512i words, int byte) {
    return _mm512_shuffle_epi8(words, __m512i((lane_numbers() % 4 * 4 + byte) * 0x01010101));
  };
  const __m512i signs = __m512i(signs_of_runs(signs_and_scale));
  UNROLL for (int odd = 0; odd < 2; ++odd) {
    const __m512i index = __m512i(indices >> 8 * odd);
    const auto quarter = [&](int first) {
      return _mm512_permutex2var_epi16(load<__m512i>(kIq2Grid + first), index,
                                       load<__m512i>(kIq2Grid + first + 32));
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
  static constexpr Table<u64, 256> kMagnitudes([](int index) {
    u64 run = 0;
    for (int i = 0; i < 8; ++i)
      run |= static_cast<u64>(kIq2Magnitudes[kIq2Grid[index] >> 2 * i & 3]) << 8 * i;
    return run;
  });
  const Words signs = signs_of_runs(signs_and_scale);
  UNROLL for (int run = 0; run < 4; ++run) {
    const auto of_lane = [&](int lane) { return kMagnitudes.at[indices[lane] >> 8 * run & 255]; };
#ifdef HALOQ_AVX2
    const auto four = [&](int first) {
      const auto repeated = [&](int lane) { return _mm256_set1_epi64x(of_lane(first + lane)); };
      return __m256(_mm256_blend_epi32(_mm256_blend_epi32(repeated(0), repeated(1), 0x0c),
                                       _mm256_blend_epi32(repeated(4), repeated(5), 0xc0), 0xf0));
    };
    const __m256 a = four(0), b = four(2);
    const __m256 halves[2] = {_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd)};
    const Words own_signs =
        Words(_mm256_shuffle_epi8(__m256i(signs), __m256i((lane_numbers() % 4 * 4 + run) * 0x01010101)));
    UNROLL for (int half = 0; half < 2; ++half) {
      // Any set bit carries a byte past 127, and so makes it negative.
      const __m256i directions = __m256i((own_signs & 0x08040201u << 4 * half) + 0x7f7f7f7f);
      block.codes[2 * run + half] =
          Words(_mm256_add_epi8(_mm256_sign_epi8(__m256i(halves[half]), directions), _mm256_set1_epi8(64)));
    }
#else
    typedef i8 Bytes __attribute__((vector_size(4 * kLanes)));
    const Words own_signs = (signs >> 8 * run & 255) * 0x01010101;
    UNROLL for (int half = 0; half < 2; ++half) {
      const Words codes =
          from_lanes<Words>([&](int lane) { return static_cast<u32>(of_lane(lane) >> 32 * half); });
      const Bytes positive = Bytes(own_signs & 0x08040201u << 4 * half) == 0;
      block.codes[2 * run + half] = Words(64 - ((Bytes(codes) ^ positive) - positive));
    }
#endif
  }
}

#endif
#endif

}  // namespace haloq::cpu::HALOQ_ISA
