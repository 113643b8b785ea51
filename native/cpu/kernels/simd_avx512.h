// AVX-512, without or with VNNI, VBMI and BITALG, which came with Zen 4 and Ice Lake. Included by simd.h.
#pragma once

namespace haloq::cpu::HALOQ_ISA {

// Tile shapes that fill the 32 registers.
constexpr int kIntegerTileRows = 6;
constexpr int kFloatTileVectors = 4;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Floats load_some(const float* from, int count) {
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
}
INLINE void store_some(float* to, Floats value, int count) {
  _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
}

INLINE Floats from_halves(Shorts halves) { return _mm512_cvtph_ps(__m256i(halves)); }
INLINE Shorts to_halves(Floats value) { return Shorts(_mm512_maskz_cvtps_ph(0xffff, value, 0)); }
INLINE Words widen(Shorts shorts) { return Words(_mm512_cvtepu16_epi32(__m256i(shorts))); }
INLINE Words widen(const u8* bytes) { return Words(_mm512_cvtepu8_epi32(load<__m128i>(bytes))); }
INLINE void store_bytes(void* to, Ints value) { store(to, _mm512_cvtepi32_epi8(__m512i(value))); }

INLINE float largest(Floats value) { return _mm512_reduce_max_ps(value); }
INLINE i32 largest(Ints value) { return _mm512_reduce_max_epi32(__m512i(value)); }
INLINE i32 total(Ints value) { return _mm512_reduce_add_epi32(__m512i(value)); }
INLINE u32 lanes_above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

#ifdef HALOQ_VNNI

constexpr char kName[] = "avx512vnni";
constexpr int kFullOffset = 128;

INLINE Ints dot_full(Ints sum, Words weights, Ints inputs) {
  // As an intrinsic, GCC 12 copies the sum to another register and back around every use.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}
INLINE Ints dot_small(Ints sum, Words weights, Ints inputs) { return dot_full(sum, weights, inputs); }

#else

constexpr char kName[] = "avx512";
constexpr int kFullOffset = 0;

// As with AVX2.
INLINE Ints dot_small(Ints sum, Words weights, Ints inputs) {
  sum +=
      Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs)), _mm512_set1_epi16(1)));
  asm("" : "+v"(sum));
  return sum;
}
INLINE Ints dot_full(Ints sum, Words weights, Ints inputs) {
  const __m512i w = __m512i(weights), x = __m512i(inputs);
  return dot_small(sum, Words(_mm512_abs_epi8(w)),
                   Ints(_mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x)));
}

#endif

INLINE Words look_up_nibbles(const i8* table, Words nibbles) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(nibbles)));
}
INLINE Words shuffle_bytes(Words bytes, Words places) {
  return Words(_mm512_shuffle_epi8(__m512i(bytes), __m512i(places)));
}
INLINE Words negate_bytes(Words bytes, Words flags, u32 bits) {
  const __mmask64 negative = _mm512_test_epi8_mask(__m512i(flags), _mm512_set1_epi32(bits));
  return Words(_mm512_mask_sub_epi8(__m512i(bytes), negative, __m512i{}, __m512i(bytes)));
}
INLINE Words look_up_words(const u32* table, Words index) {
  return Words(_mm512_i32gather_epi32(__m512i(index), table, 4));
}
INLINE void look_up_pairs(const u32* table, Words index, Words words[2]) {
  const __m512i even = _mm512_i64gather_epi64(__m512i(index) & 0xffffffff, table, 8);
  const __m512i odd = _mm512_i64gather_epi64(_mm512_srli_epi64(__m512i(index), 32), table, 8);
  words[0] = Words(_mm512_mask_shuffle_epi32(even, 0xaaaa, odd, _MM_PERM_CCAA));
  words[1] = Words(_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB));
}

INLINE void LaneRows::transpose_four(i64 offset, Words words[4]) const {
  __m512i rows[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    rows[i] = _mm512_broadcast_i32x4(load<__m128i>(row[i] + offset));
    UNROLL for (int part = 1; part < 4; ++part) {
      rows[i] =
          _mm512_mask_broadcast_i32x4(rows[i], 15 << 4 * part, load<__m128i>(row[i + 4 * part] + offset));
    }
  }
  const __m512i low[2] = {_mm512_unpacklo_epi32(rows[0], rows[1]), _mm512_unpacklo_epi32(rows[2], rows[3])};
  const __m512i high[2] = {_mm512_unpackhi_epi32(rows[0], rows[1]), _mm512_unpackhi_epi32(rows[2], rows[3])};
  words[0] = Words(_mm512_unpacklo_epi64(low[0], low[1]));
  words[1] = Words(_mm512_unpackhi_epi64(low[0], low[1]));
  words[2] = Words(_mm512_unpacklo_epi64(high[0], high[1]));
  words[3] = Words(_mm512_unpackhi_epi64(high[0], high[1]));
}

INLINE void LaneRows::transpose(i64 offset, Words words[8]) const {
  __m512i rows[8], pairs[8], quads[8];
  UNROLL for (int i = 0; i < 8; ++i) {
    const int lane = i < 4 ? i : i + 4;
    rows[i] = _mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(row[lane] + offset)),
                                 load<__m256i>(row[lane + 4] + offset), 1);
  }
  UNROLL for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm512_unpacklo_epi32(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm512_unpackhi_epi32(rows[i], rows[i + 1]);
  }
  UNROLL for (int i = 0; i < 8; i += 4) {
    UNROLL for (int half = 0; half < 2; ++half) {
      quads[i + 2 * half] = _mm512_unpacklo_epi64(pairs[i + half], pairs[i + half + 2]);
      quads[i + 2 * half + 1] = _mm512_unpackhi_epi64(pairs[i + half], pairs[i + half + 2]);
    }
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    words[i] = Words(_mm512_shuffle_i32x4(quads[i], quads[i + 4], 0x88));
    words[i + 4] = Words(_mm512_shuffle_i32x4(quads[i], quads[i + 4], 0xdd));
  }
}

}  // namespace haloq::cpu::HALOQ_ISA
