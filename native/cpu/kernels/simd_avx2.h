// AVX2 with FMA and F16C. Included by simd.h.
#pragma once

namespace haloq::cpu::avx2 {

constexpr char kName[] = "avx2";
constexpr int kFullOffset = 0;
// Tile shapes that fill the 16 registers.
constexpr int kIntegerTileRows = 4;
constexpr int kFloatTileVectors = 2;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Floats load_some(const float* from, int count) {
  return count == kLanes ? load<Floats>(from)
                         : Floats(_mm256_maskload_ps(from, __m256i(lane_numbers() < count)));
}
INLINE void store_some(float* to, Floats value, int count) {
  if (count == kLanes) return store(to, value);
  _mm256_maskstore_ps(to, __m256i(lane_numbers() < count), value);
}

INLINE Floats from_halves(Shorts halves) { return _mm256_cvtph_ps(__m128i(halves)); }
INLINE Shorts to_halves(Floats value) { return Shorts(_mm256_cvtps_ph(value, 0)); }
INLINE Words widen(Shorts shorts) { return Words(_mm256_cvtepu16_epi32(__m128i(shorts))); }
INLINE Words widen(const u8* bytes) {
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<i64>(bytes))));
}
INLINE void store_bytes(void* to, Ints value) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(value)), _mm256_extracti128_si256(__m256i(value), 1));
  store<i64>(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

template <class Vector, class Join>
INLINE auto across_lanes(Vector value, const Join& join) {
  value = join(value, Vector(_mm256_permute2x128_si256(__m256i(value), __m256i(value), 1)));
  value = join(value, Vector(_mm256_shuffle_epi32(__m256i(value), 0x4e)));
  return join(value, Vector(_mm256_shuffle_epi32(__m256i(value), 0xb1)))[0];
}
INLINE float largest(Floats value) { return across_lanes(value, greater<Floats>); }
INLINE i32 largest(Ints value) { return across_lanes(value, greater<Ints>); }
INLINE i32 total(Ints value) {
  return across_lanes(value, [](Ints a, Ints b) { return a + b; });
}
INLINE u32 lanes_above(Floats a, Floats b) { return _mm256_movemask_ps(__m256(a > b)); }

INLINE Ints dot_small(Ints sum, Words weights, Ints inputs) {
  sum +=
      Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)), _mm256_set1_epi16(1)));
  // Keeps the compiler from regrouping a block's additions, which would hold all its products in memory.
  asm("" : "+x"(sum));
  return sum;
}
// Sums of two products saturate at 16 bits, so the weights' signs move to the inputs.
INLINE Ints dot_full(Ints sum, Words weights, Ints inputs) {
  return dot_small(sum, Words(_mm256_abs_epi8(__m256i(weights))),
                   Ints(_mm256_sign_epi8(__m256i(inputs), __m256i(weights))));
}

INLINE Words look_up_nibbles(const i8* table, Words nibbles) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(nibbles)));
}
INLINE Words shuffle_bytes(Words bytes, Words places) {
  return Words(_mm256_shuffle_epi8(__m256i(bytes), __m256i(places)));
}
INLINE Words negate_bytes(Words bytes, Words flags, u32 bits) {
  // Any set bit carries a byte past 127, and so makes it negative.
  return Words(_mm256_sign_epi8(__m256i(bytes), __m256i((flags & bits) + 0x7f7f7f7f)));
}
INLINE Words look_up_words(const u32* table, Words index) {
  return Words(_mm256_i32gather_epi32(reinterpret_cast<const i32*>(table), __m256i(index), 4));
}
template <class IndexOfLane>
INLINE void look_up_pairs(const u32* table, const IndexOfLane& index, Words words[2]) {
  const auto four = [&](int first) {
    const auto repeated = [&](int lane) {
      return _mm256_set1_epi64x(load<i64>(table + 2 * u64{index(first + lane)}));
    };
    return __m256(_mm256_blend_epi32(_mm256_blend_epi32(repeated(0), repeated(1), 0x0c),
                                     _mm256_blend_epi32(repeated(4), repeated(5), 0xc0), 0xf0));
  };
  const __m256 a = four(0), b = four(2);
  words[0] = Words(_mm256_shuffle_ps(a, b, 0x88));
  words[1] = Words(_mm256_shuffle_ps(a, b, 0xdd));
}
INLINE void look_up_pairs(const u32* table, Words index, Words words[2]) {
  look_up_pairs(table, [&](int lane) { return index[lane]; }, words);
}

INLINE void LaneRows::transpose_four(i64 offset, Words words[4]) const {
  __m256i rows[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_set_m128i(load<__m128i>(row[i + 4] + offset), load<__m128i>(row[i] + offset));
  }
  const __m256i low[2] = {_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpacklo_epi32(rows[2], rows[3])};
  const __m256i high[2] = {_mm256_unpackhi_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[2], rows[3])};
  words[0] = Words(_mm256_unpacklo_epi64(low[0], low[1]));
  words[1] = Words(_mm256_unpackhi_epi64(low[0], low[1]));
  words[2] = Words(_mm256_unpacklo_epi64(high[0], high[1]));
  words[3] = Words(_mm256_unpackhi_epi64(high[0], high[1]));
}
INLINE void LaneRows::transpose(i64 offset, Words words[8]) const {
  transpose_four(offset, words);
  transpose_four(offset + 16, words + 4);
}

}  // namespace haloq::cpu::avx2
