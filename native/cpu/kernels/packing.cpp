#include "cpu/kernels/packing.h"

namespace haloq::cpu::HALOQ_ISA {
namespace {

// A small float with a sign, no infinity, and subnormals.
template <int kExponentBits, int kMantissaBits, int kLargest>
struct Minifloat {
  static constexpr int kBits = kExponentBits + kMantissaBits, kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr u32 kRebias = (127 - kBias) << 23, kLeastNormalCode = 1 << kMantissaBits;
  static constexpr float kStep = 1.0f / (1 << (kBias - 1 + kMantissaBits));

  static INLINE Floats decode(Words code) {
    const Words magnitude = code & ((1 << kBits) - 1);
    const Words value = magnitude < kLeastNormalCode ? Words(to_floats(magnitude) * kStep)
                                                     : (magnitude << kDropped) + kRebias;
    return Floats(value | code >> kBits << 31);
  }
  static INLINE Words encode(Floats value) {
    const Floats magnitude = Floats(lesser(Words(value) & 0x7fffffff, Words(splat(float{kLargest}))));
    const Words bits = Words(magnitude);
    const Words normal = (bits - kRebias + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
    const Words subnormal = Words(magnitude / kStep + kRounder) & 0xff;
    return (magnitude < kStep * kLeastNormalCode ? subnormal : normal) | Words(value) >> 31 << kBits;
  }
};
using E4M3 = Minifloat<4, 3, 448>;
using E2M1 = Minifloat<2, 1, 6>;

INLINE float decode_e8m0(u8 code) { return code ? __builtin_bit_cast(float, u32{code} << 23) : 0x1p-127f; }
INLINE u8 e8m0_at_least(float value) { return (__builtin_bit_cast(u32, value) + 0x7fffff) >> 23; }
INLINE float decode_e4m3(u8 code) { return E4M3::decode(Words(splat(i32{code})))[0]; }

INLINE void store_codes(u8* to, Words codes) { store_bytes(to, Ints(codes << 24) >> 24); }

float largest_magnitude(const float* x, int count) {
  Ints peak{};
  for (int i = 0; i < count; i += kLanes) peak = greater(peak, load<Ints>(x + i) & 0x7fffffff);
  return __builtin_bit_cast(float, largest(peak));
}

void pack_bf16(u8* out, const float* x, i64 width) {
  for (i64 i = 0; i < width; ++i) {
    const u32 bits = __builtin_bit_cast(u32, x[i]);
    store<u16>(out + 2 * i, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
}

void pack_e4m3(u8* out, const float* x, i64 width, int block) {
  for (i64 first = 0; first < width; first += block) {
    const u8 code = e8m0_at_least(greater(largest_magnitude(x + first, block), 1e-4f) / 448);
    out[width + first / block] = code;
    for (i64 i = first; i < first + block; i += kLanes) {
      store_codes(out + i, E4M3::encode(load<Floats>(x + i) / decode_e8m0(code)));
    }
  }
}

void decode_e4m3(float* out, const u8* row, i64 width, int block) {
  const u8* scales = row + width;
  for (i64 first = 0; first < width; first += block) {
    const float scale = decode_e8m0(*scales++);
    for (i64 i = first; i < first + block; i += kLanes) store(out + i, E4M3::decode(widen(row + i)) * scale);
  }
}

// The scales of the two halves of the 32 values from `first`.
INLINE void e2m1_scales(float halves[2], const u8* row, Type type, i64 width, i64 first) {
  const u8* scales = row + width / 2;
  for (int half = 0; half < 2; ++half) {
    halves[half] =
        type == Type::E2M1_16 ? decode_e4m3(scales[first / 16 + half]) : decode_e8m0(scales[first / 32]);
  }
}

void pack_e2m1(u8* out, const float* x, Type type, i64 width) {
  const int block = type == Type::E2M1_16 ? 16 : 32;
  for (i64 first = 0; first < width; first += block) {
    const float peak = largest_magnitude(x + first, block);
    out[width / 2 + first / block] = type == Type::E2M1_16
                                         ? E4M3::encode(splat(greater(peak, 6 * 0x1p-9f) / 6))[0]
                                         : e8m0_at_least(greater(peak, 6 * 0x1p-126f) / 6);
  }
  for (i64 first = 0; first < width; first += 32) {
    float scales[2];
    e2m1_scales(scales, out, type, width, first);
    for (int i = 0; i < 16; i += kLanes) {
      store_codes(out + first / 2 + i, E2M1::encode(load<Floats>(x + first + i) / scales[0]) |
                                           E2M1::encode(load<Floats>(x + first + 16 + i) / scales[1]) << 4);
    }
  }
}

void decode_e2m1(float* out, const u8* row, Type type, i64 width) {
  for (i64 first = 0; first < width; first += 32) {
    float scales[2];
    e2m1_scales(scales, row, type, width, first);
    for (int i = 0; i < 16; i += kLanes) {
      const Words codes = widen(row + first / 2 + i);
      store(out + first + i, E2M1::decode(codes & 15) * scales[0]);
      store(out + first + 16 + i, E2M1::decode(codes >> 4) * scales[1]);
    }
  }
}

void decode_shorts(float* out, const u8* row, Type type, i64 width) {
  for_vectors(width, [&](i64 i, int count) {
    Shorts shorts{};
    std::memcpy(&shorts, row + 2 * i, 2 * count);
    store_some(out + i, type == Type::F16 ? from_halves(shorts) : Floats(widen(shorts) << 16), count);
  });
}

}  // namespace

void pack_row(u8* out, const float* x, Type type, i64 width) {
  if (type == Type::F32) return void(std::memcpy(out, x, width * sizeof(float)));
  if (type == Type::BF16) return pack_bf16(out, x, width);
  store<u32>(out + row_bytes(type, width) - 4, 0);  // the padding
  if (type == Type::E4M3_32) return pack_e4m3(out, x, width, 32);
  if (type != Type::E4M3_TAIL) return pack_e2m1(out, x, type, width);
  pack_bf16(out, x + width - kBf16Tail, kBf16Tail);
  pack_e4m3(out + 2 * kBf16Tail, x, width - kBf16Tail, 64);
}

void decode_row(float* out, const u8* row, Type type, i64 width) {
  if (type == Type::F32) return void(std::memcpy(out, row, width * sizeof(float)));
  if (is_float(type)) return decode_shorts(out, row, type, width);
  if (type == Type::E4M3_32) return decode_e4m3(out, row, width, 32);
  if (type != Type::E4M3_TAIL) return decode_e2m1(out, row, type, width);
  decode_shorts(out + width - kBf16Tail, row, Type::BF16, kBf16Tail);
  decode_e4m3(out, row + 2 * kBf16Tail, width - kBf16Tail, 64);
}

}  // namespace haloq::cpu::HALOQ_ISA
