// Values of any format, as F32.
#pragma once

#include "decode.h"

namespace haloq::gpu {

DEVICE float from_e8m0(u32 code) { return float_of(code ? code << 23 : 1u << 22); }
// The least power of two that is at least x.
DEVICE u32 e8m0_above(float x) { return (bits_of(x) + 0x7fffff) >> 23; }
DEVICE float from_e4m3(u32 code) { return from_half((code & 127) << 7 | (code & 128) << 8) * 256; }
DEVICE float from_e2m1(u32 code) { return from_half((code & 7) << 9 | (code & 8) << 12) * 16384; }
DEVICE float from_bf16(u32 code) { return float_of(code << 16); }
DEVICE float half_at(const u8* place) { return from_half(load<u16>(place)); }

template <Type type>
DEVICE float value_at(const u8* row, u32 width, u32 i) {
  if constexpr (type == Type::F32) return load<float>(row + 4 * i);
  if constexpr (type == Type::F16) return half_at(row + 2 * i);
  if constexpr (type == Type::BF16) return from_bf16(load<u16>(row + 2 * i));
  if constexpr (type == Type::E4M3_32) return from_e4m3(row[i]) * from_e8m0(row[width + i / 32]);
  if constexpr (type == Type::E2M1_16 || type == Type::E2M1_32) {
    const float value = from_e2m1(row[i / 32 * 16 + i % 16] >> i % 32 / 16 * 4);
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

// For floats and packed rows.
DEVICE float entry_at(Type type, const u8* row, u32 width, u32 i) {
  switch (type) {
    HALOQ_READ(F32)
    HALOQ_READ(F16)
    HALOQ_READ(BF16)
    HALOQ_READ(E4M3_32)
    HALOQ_READ(E2M1_16)
    HALOQ_READ(E2M1_32)
    HALOQ_READ(E4M3_TAIL)
    default:
      return __builtin_nanf("");
  }
}

#undef HALOQ_READ

// Calls visit(i, value) for values `first` to `first + 32` of a row of any type, as far as it reaches.
// `first` is a multiple of 32.
template <class Visit>
DEVICE void for_run(Type type, const u8* row, u32 width, u32 first, Visit visit) {
  DecodedRun run{};
  switch (type) {
#define HALOQ_DECODE(name)                            \
  case Type::name:                                    \
    run = decode_in_row<Type::name>(row, first / 32); \
    break;
    HALOQ_QUANTISED_TYPES(HALOQ_DECODE)
#undef HALOQ_DECODE
    default:
      ROLLED for (u32 i = 0; i < min(width - first, 32u); ++i)
          visit(i, entry_at(type, row, width, first + i));
      return;
  }
  UNROLL for (u32 i = 0; i < 32; ++i) {
    visit(i, run.scale[i / 16] * i8(run.codes[i / 4] >> i % 4 * 8) - run.minimum[i / 16]);
  }
}

}  // namespace haloq::gpu
