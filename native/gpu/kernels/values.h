// Single values of any format, as F32.
#pragma once

#include "../../formats/iq2_grid.h"
#include "common.h"

namespace haloq::gpu {

DEVICE float from_e8m0(u32 code) { return float_of(code ? code << 23 : 1u << 22); }
DEVICE float from_e4m3(u32 code) { return from_half((code & 127) << 7 | (code & 128) << 8) * 256; }
DEVICE float from_e2m1(u32 code) { return from_half((code & 7) << 9 | (code & 8) << 12) * 16384; }
DEVICE float from_bf16(u32 code) { return float_of(code << 16); }
DEVICE float half_at(const u8* place) { return from_half(load<u16>(place)); }

// The six-bit scale and minimum of one run of 32 in a Q4_K block, from the block's first 16 bytes.
DEVICE u32x2 q4_k_factors(u32x4 head, u32 run) {
  const u32 shift = run % 4 * 8, scale = head[1] >> shift, least = head[2] >> shift, low = head[3] >> shift;
  if (run < 4) return u32x2{scale & 63, least & 63};
  return u32x2{(low & 15) | (scale >> 2 & 48), (low >> 4 & 15) | (least >> 2 & 48)};
}

// Seven sign bits, and an eighth that makes their count even.
constexpr u32 iq2_signs(u32 seven) { return seven | (__builtin_popcount(seven) & 1) << 7; }

template <Type type>
DEVICE float value_at(const u8* row, u32 width, u32 i) {
  [[maybe_unused]] const u8* block = row + i / block_values(type) * row_bytes(type, block_values(type));
  [[maybe_unused]] const u32 run = i % 256 / 32, j = i % 32;
  if constexpr (type == Type::F32) return load<float>(block);
  if constexpr (type == Type::F16) return half_at(block);
  if constexpr (type == Type::BF16) return from_bf16(load<u16>(block));
  if constexpr (type == Type::Q8_0) return half_at(block) * i8(block[2 + j]);
  if constexpr (type == Type::Q2_K) {
    const u32 factors = block[i % 256 / 16], code = block[16 + run / 4 * 32 + j] >> run % 4 * 2 & 3;
    return half_at(block + 80) * (factors & 15) * code - half_at(block + 82) * (factors >> 4);
  }
  if constexpr (type == Type::Q4_K) {
    const u32x2 factors = q4_k_factors(load<u32x4>(block), run);
    const u32 code = block[16 + run / 2 * 32 + j] >> run % 2 * 4 & 15;
    return half_at(block) * factors[0] * code - half_at(block + 2) * factors[1];
  }
  if constexpr (type == Type::Q6_K) {
    const i32 low = block[run / 4 * 64 + run % 2 * 32 + j] >> run % 4 / 2 * 4 & 15;
    const i32 high = block[128 + run / 4 * 32 + j] >> run % 4 * 2 & 3;
    return half_at(block + 208) * i8(block[192 + i % 256 / 16]) * (low + 16 * high - 32);
  }
  if constexpr (type == Type::IQ2_XXS) {
    const u32 extra = load<u32>(block + 6 + 8 * run),
              level = kIq2Grid[block[2 + 8 * run + j / 8]] >> j % 8 * 2;
    constexpr u32 magnitudes = kIq2Magnitudes[0] | kIq2Magnitudes[1] << 8 | kIq2Magnitudes[2] << 16;
    const float value = half_at(block) * (0.5f + (extra >> 28)) * 0.25f * (magnitudes >> level % 4 * 8 & 255);
    return iq2_signs(extra >> j / 8 * 7 & 127) >> j % 8 & 1 ? -value : value;
  }
  if constexpr (type == Type::E4M3_32) return from_e4m3(row[i]) * from_e8m0(row[width + i / 32]);
  if constexpr (type == Type::E2M1_16 || type == Type::E2M1_32) {
    const float value = from_e2m1(row[i / 32 * 16 + i % 16] >> j / 16 * 4);
    const u8* scales = row + width / 2;
    return value * (type == Type::E2M1_16 ? from_e4m3(scales[i / 16]) : from_e8m0(scales[i / 32]));
  }
  if constexpr (type == Type::E4M3_TAIL) {
    const u32 head = width - kBf16Tail;
    if (i >= head) return from_bf16(load<u16>(row + 2 * (i - head)));
    return from_e4m3(row[2 * kBf16Tail + i]) * from_e8m0(row[2 * kBf16Tail + head + i / 64]);
  }
}

#define HALOQ_READ(name) \
  case Type::name:       \
    return value_at<Type::name>(row, width, i);

DEVICE float weight_at(Type type, const u8* row, u32 width, u32 i) {
  switch (type) {
    HALOQ_WEIGHT_TYPES(HALOQ_READ)
    default:
      return 0;
  }
}

DEVICE float entry_at(Type type, const u8* row, u32 width, u32 i) {
  switch (type) {
    HALOQ_READ(BF16)
    HALOQ_READ(E4M3_32)
    HALOQ_READ(E2M1_16)
    HALOQ_READ(E2M1_32)
    HALOQ_READ(E4M3_TAIL)
    default:
      return value_at<Type::F32>(row, width, i);
  }
}

#undef HALOQ_READ

}  // namespace haloq::gpu
