// Any little-endian CPU. Included by simd.h.
#pragma once

namespace haloq::cpu::portable {

constexpr char kName[] = "portable";
constexpr int kFullOffset = 0;
constexpr int kIntegerTileRows = 2;
constexpr int kFloatTileVectors = 2;

template <class Vector, class Lane>
INLINE Vector from_lanes(const Lane& lane) {
  return Vector{lane(0), lane(1), lane(2), lane(3)};
}

INLINE Floats fma(Floats a, Floats b, Floats c) {
  return from_lanes<Floats>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

INLINE Floats load_some(const float* from, int count) {
  return from_lanes<Floats>([&](int i) { return i < count ? from[i] : 0.0f; });
}
INLINE void store_some(float* to, Floats value, int count) {
  for (int i = 0; i < count; ++i) to[i] = value[i];
}

INLINE Words widen(Shorts shorts) { return __builtin_convertvector(shorts, Words); }
INLINE Words widen(const u8* bytes) { return Words{bytes[0], bytes[1], bytes[2], bytes[3]}; }
INLINE void store_bytes(void* to, Ints value) {
  for (int i = 0; i < kLanes; ++i) static_cast<i8*>(to)[i] = static_cast<i8>(value[i]);
}

INLINE Floats from_halves(Shorts halves) {
  const Words bits = widen(halves), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + (112 << 23), subnormal = Words(to_floats(magnitude) * 0x1p-24f);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return Floats((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
}
INLINE Shorts to_halves(Floats value) {
  const Words magnitude = Words(value) & 0x7fffffff;
  // Adding 0.5 leaves a subnormal half, rounded, in the low bits.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) & 0x7ff;
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words finite = magnitude < (113 << 23) ? subnormal : lesser(normal, Words(splat(0x7c00)));
  return __builtin_convertvector((magnitude > 0x7f800000 ? 0x7e00 : finite) | (Words(value) >> 16 & 0x8000),
                                 Shorts);
}

template <class Vector>
INLINE auto largest(Vector value) {
  return greater(greater(value[0], value[1]), greater(value[2], value[3]));
}
INLINE i32 total(Ints value) { return value[0] + value[1] + value[2] + value[3]; }
INLINE u32 lanes_above(Floats a, Floats b) { return total((a > b) & Ints{1, 2, 4, 8}); }

INLINE Ints dot_full(Ints sum, Words weights, Ints inputs) {
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sum += (Ints(weights << shift) >> 24) * (Ints(Words(inputs) << shift) >> 24);
  }
  return sum;
}
INLINE Ints dot_small(Ints sum, Words weights, Ints inputs) { return dot_full(sum, weights, inputs); }

INLINE Words look_up_nibbles(const i8* table, Words nibbles) {
  typedef i8 Bytes __attribute__((vector_size(4 * kLanes)));
  Bytes bytes = Bytes(nibbles);
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[bytes[i]];
  return Words(bytes);
}
INLINE Words look_up_words(const u32* table, Words index) {
  return from_lanes<Words>([&](int i) { return table[index[i]]; });
}
INLINE void look_up_pairs(const u32* table, Words index, Words words[2]) {
  for (int half = 0; half < 2; ++half) words[half] = look_up_words(table + half, 2 * index);
}

INLINE void LaneRows::transpose_four(i64 offset, Words words[4]) const {
  for (int word = 0; word < 4; ++word) {
    words[word] = from_lanes<Words>([&](int i) { return load<u32>(row[i] + offset + 4 * word); });
  }
}
INLINE void LaneRows::transpose(i64 offset, Words words[8]) const {
  transpose_four(offset, words);
  transpose_four(offset + 16, words + 4);
}

}  // namespace haloq::cpu::portable
