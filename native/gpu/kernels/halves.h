// Sixteen values of sequence state or queries at a time, as F16. They come from normalised vectors, so they
// are in range, and the packed formats lose nothing.
#pragma once

#include "values.h"

namespace haloq::gpu {

constexpr float kLargestHalf = 65504;

DEVICE u32 both_halves(float x) { return to_halves(x, x); }

// The bytes of a word as the high bytes of four halves.
DEVICE u32x2 as_high_bytes(u32 word) {
  return u32x2{pick_bytes(0, word, 0x01040004), pick_bytes(0, word, 0x03040204)};
}

DEVICE Halves f32_halves(const void* values) {
  Halves out;
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32x2 pair = load<u32x2>(static_cast<const u8*>(values) + 8 * i);
    out[i] = to_halves(clamp(float_of(pair[0]), kLargestHalf), clamp(float_of(pair[1]), kLargestHalf));
  }
  return out;
}

DEVICE u32 bf16_pair(u32 word) {
  return to_halves(clamp(from_bf16(word), kLargestHalf), clamp(float_of(word & 0xffff0000), kLargestHalf));
}

DEVICE Halves bf16_halves(const u8* values) {
  Halves out = load<Halves>(values);
  UNROLL for (int i = 0; i < 8; ++i) out[i] = bf16_pair(out[i]);
  return out;
}

DEVICE Halves e4m3_halves(const u8* codes, float scale) {
  const u32x4 words = load<u32x4>(codes);
  const u32 factor = both_halves(min(scale * 256, kLargestHalf));
  Halves out;
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32 pair = as_high_bytes(words[i / 2])[i % 2];
    out[i] = multiply_halves((pair >> 1 & 0x3f803f80) | (pair & 0x80008000), factor);
  }
  return out;
}

DEVICE Halves e2m1_halves(const u8* row, u32 chunk, float scale) {
  const u32x4 words = load<u32x4>(row + chunk / 2 * 16) >> chunk % 2 * 4;
  const u32 factor = both_halves(min(scale, 8192.f));
  Halves out;
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32 magnitudes = pick_bytes(0x46444240, 0x3e3c3800, words[i / 2] & 0x07070707);
    out[i] = multiply_halves(as_high_bytes(magnitudes | (words[i / 2] << 4 & 0x80808080))[i % 2], factor);
  }
  return out;
}

// Values 16 * chunk and on of an index key or query.
DEVICE Halves key_halves(Type type, const u8* row, u32 width, u32 chunk) {
  if (type == Type::F32) return f32_halves(row + 64 * chunk);
  return e2m1_halves(row, chunk, from_e8m0(row[width / 2 + chunk / 2]));
}

// The same of any entry.
template <Type type>
DEVICE Halves entry_halves(const u8* row, u32 width, u32 chunk) {
  const u32 head = width - kBf16Tail;
  switch (type) {
    case Type::BF16:
      return bf16_halves(row + 32 * chunk);
    case Type::E4M3_32:
      return e4m3_halves(row + 16 * chunk, from_e8m0(row[width + chunk / 2]));
    case Type::E2M1_16:
      return e2m1_halves(row, chunk, from_e4m3(row[width / 2 + chunk]));
    case Type::E4M3_TAIL:
      if (16 * chunk >= head) return bf16_halves(row + 2 * (16 * chunk - head));
      return e4m3_halves(row + 2 * kBf16Tail + 16 * chunk, from_e8m0(row[2 * kBf16Tail + head + chunk / 4]));
    default:
      return key_halves(type, row, width, chunk);
  }
}

template <Type type>
struct KnownType {
  static constexpr Type kValue = type;
};

// Calls work(KnownType<type>{}), so that its loads need no branch between them.
template <class Work>
DEVICE void with_entry_type(Type type, Work work) {
  switch (type) {
#define HALOQ_CASE(name) \
  case Type::name:       \
    return work(KnownType<Type::name>{});
    HALOQ_CASE(BF16)
    HALOQ_CASE(E4M3_32)
    HALOQ_CASE(E2M1_16)
    HALOQ_CASE(E2M1_32) HALOQ_CASE(E4M3_TAIL)
#undef HALOQ_CASE
        default : return work(KnownType<Type::F32>{});
  }
}

}  // namespace haloq::gpu
