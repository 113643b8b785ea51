// Runs of 32 weights. `fetch` only loads, so that it can go a step ahead; `unpack` makes eight F16 values.
#pragma once

#include <fragments.h>
#include <iq2_tables.h>

namespace haloq::gpu {

// What a format keeps in shared memory.
struct NoTables {
  DEVICE void fill(u32) {}
};

struct WithoutTables {
  template <u32 copies>
  using Tables = NoTables;
};

// The four bytes of a word, each less `zero`. An F16 of 0x6400 + b is 1024 + b.
template <u32 zero>
DEVICE u32x2 byte_halves(u32 word) {
  constexpr u32 less = (0xe400 + zero) * 0x10001;
  return u32x2{add_halves(pick_bytes(0x64, word, 0x04010400), less),
               add_halves(pick_bytes(0x64, word, 0x04030402), less)};
}

// Two whole numbers below 1024, as halves.
DEVICE u32 small_numbers(u32 both) { return add_halves(both | 0x64006400, 0xe400e400); }

// Eight byte codes, as (code - zero) * scale.
template <u32 zero>
DEVICE u32x4 scaled_codes(u32 first, u32 second, u32 scale) {
  const u32x2 a = byte_halves<zero>(first), b = byte_halves<zero>(second);
  return u32x4{multiply_halves(a[0], scale), multiply_halves(a[1], scale), multiply_halves(b[0], scale),
               multiply_halves(b[1], scale)};
}

// Eight byte codes, as (code - zero) * factor + offset. Those are the low and the high half of `both`.
template <u32 zero = 0>
DEVICE u32x4 offset_codes(u32 first, u32 second, u32 both) {
  const u32x2 a = byte_halves<zero>(first), b = byte_halves<zero>(second);
  const u32 factor = half_twice<0>(both), offset = half_twice<1>(both);
  return u32x4{fma_halves(a[0], factor, offset), fma_halves(a[1], factor, offset),
               fma_halves(b[0], factor, offset), fma_halves(b[1], factor, offset)};
}

// A block's scale times the low of two whole numbers, and minus its minimum times the high one.
DEVICE u32 factor_and_offset(u32 scale_and_minimum, u32 numbers) {
  return multiply_halves(scale_and_minimum ^ 0x80000000, small_numbers(numbers));
}

// The six-bit scale and minimum of one run of 32 in a Q4_K block, from the block's first 16 bytes.
DEVICE u32x2 q4_k_factors(u32x4 head, u32 run) {
  const u32 shift = run % 4 * 8, scale = head[1] >> shift, least = head[2] >> shift, low = head[3] >> shift;
  if (run < 4) return u32x2{scale & 63, least & 63};
  return u32x2{(low & 15) | (scale >> 2 & 48), (low >> 4 & 15) | (least >> 2 & 48)};
}

template <Type type>
struct Run;

template <>
struct Run<Type::F32> : WithoutTables {
  f32x8 values[4];
  DEVICE void fetch(const u8* block, u32) {
    UNROLL for (int i = 0; i < 4; ++i) values[i] = load_weights<f32x8, 16>(block + 32 * i);
  }
  DEVICE u32x4 unpack(u32 piece, u32, const NoTables&) const {
    const f32x8 v = values[piece];
    return u32x4{to_halves(v[0], v[1]), to_halves(v[2], v[3]), to_halves(v[4], v[5]), to_halves(v[6], v[7])};
  }
};

template <>
struct Run<Type::F16> : WithoutTables {
  u32x4 values[4];
  DEVICE void fetch(const u8* block, u32) {
    UNROLL for (int i = 0; i < 4; ++i) values[i] = load_weights<u32x4, 16>(block + 16 * i);
  }
  DEVICE u32x4 unpack(u32 piece, u32, const NoTables&) const { return values[piece]; }
};

template <>
struct Run<Type::BF16> : Run<Type::F16> {
  DEVICE u32x4 unpack(u32 piece, u32, const NoTables&) const {
    u32x4 out = values[piece];
    UNROLL for (int i = 0; i < 4; ++i) out[i] = to_halves(from_bf16(out[i]), float_of(out[i] & 0xffff0000));
    return out;
  }
};

template <>
struct Run<Type::Q8_0> : WithoutTables {
  u32 scale;
  Halves codes;
  DEVICE void fetch(const u8* block, u32) {
    scale = load_weights<u16, 2>(block);
    codes = load_weights<Halves, 2>(block + 2);
  }
  DEVICE u32x4 unpack(u32 piece, u32, const NoTables&) const {
    return scaled_codes<128>(codes[2 * piece] ^ 0x80808080, codes[2 * piece + 1] ^ 0x80808080,
                             half_twice<0>(scale));
  }
};

template <>
struct Run<Type::Q2_K> : WithoutTables {
  u32 factors, scales;
  Halves codes;
  DEVICE void fetch(const u8* block, u32 run) {
    factors = load_weights<u16, 2>(block + 2 * run);
    codes = load_weights<Halves, 4>(block + 16 + run / 4 * 32);
    scales = load_weights<u32, 4>(block + 80);
  }
  DEVICE u32x4 unpack(u32 piece, u32 run, const NoTables&) const {
    // The codes stay where they are in their bytes. Halves with a lower exponent make up for that.
    const u32 exponent = 0x64 - run % 4 * 8, less = (0x80 | exponent) * 0x1000100;
    const u32 numbers = (factors >> piece / 2 * 8 & 255) * 0x1001;
    const u32 both = factor_and_offset(scales, numbers & 0x000f000f);
    u32x4 out;
    UNROLL for (u32 i = 0; i < 4; ++i) {
      const u32 own = codes[2 * piece + i / 2] & 0x03030303 << run % 4 * 2;
      const u32 pair = add_halves(pick_bytes(exponent, own, i % 2 ? 0x04030402 : 0x04010400), less);
      out[i] = fma_halves(pair, half_twice<0>(both), half_twice<1>(both));
    }
    return out;
  }
};

template <>
struct Run<Type::Q4_K> : WithoutTables {
  u32x4 head;
  Halves codes;
  DEVICE void fetch(const u8* block, u32 run) {
    head = load_weights<u32x4, 16>(block);
    codes = load_weights<Halves, 16>(block + 16 + run / 2 * 32);
  }
  DEVICE u32x4 unpack(u32 piece, u32 run, const NoTables&) const {
    const Halves own = codes >> run % 2 * 4 & 0x0f0f0f0f;
    const u32x2 factors = q4_k_factors(head, run);
    return offset_codes(own[2 * piece], own[2 * piece + 1],
                        factor_and_offset(head[0], factors[0] | factors[1] << 16));
  }
};

template <>
struct Run<Type::Q6_K> : WithoutTables {
  u32 factors, scale;
  Halves low, high;
  DEVICE void fetch(const u8* block, u32 run) {
    low = load_weights<Halves, 2>(block + run / 4 * 64 + run % 2 * 32);
    high = load_weights<Halves, 2>(block + 128 + run / 4 * 32);
    factors = load_weights<u16, 2>(block + 192 + 2 * run);
    scale = load_weights<u16, 2>(block + 208);
  }
  DEVICE u32x4 unpack(u32 piece, u32 run, const NoTables&) const {
    const Halves own = (low >> run % 4 / 2 * 4 & 0x0f0f0f0f) | (high >> run % 4 * 2 & 0x03030303) << 4;
    return scaled_codes<32>(own[2 * piece], own[2 * piece + 1],
                            both_halves(from_half(scale) * i8(factors >> piece / 2 * 8)));
  }
};

template <>
struct Run<Type::IQ2_XXS> {
  template <u32 copies>
  using Tables = Iq2Tables<copies>;
  u32 scale;
  u32x2 codes;
  DEVICE void fetch(const u8* block, u32 run) {
    scale = load_weights<u16, 2>(block);
    codes = load_weights<u32x2, 2>(block + 2 + 8 * run);
  }
  template <u32 copies>
  DEVICE u32x4 unpack(u32 piece, u32, const Tables<copies>& tables) const {
    const u32 factor =
        multiply_halves(half_twice<0>(scale), half_twice<0>(small_numbers(codes[1] >> 27 | 1)));
    u32x4 out = tables.signed_point(codes, piece);
    UNROLL for (int i = 0; i < 4; ++i) out[i] = multiply_halves(out[i], factor);
    return out;
  }
};

template <>
struct Run<kAnyType> : WithoutTables {
  DecodedRun decoded;
  DEVICE u32x4 unpack(u32 piece, u32, const NoTables&) const {
    return offset_codes<128>(decoded.codes[2 * piece] ^ 0x80808080, decoded.codes[2 * piece + 1] ^ 0x80808080,
                             to_halves(decoded.scale[piece / 2], -decoded.minimum[piece / 2]));
  }
};

// The same run of several blocks, whose type is `actual`.
template <Type type, u32 count, class Block>
DEVICE void fetch_runs(Run<type> (&runs)[count], Type actual, u32 run, Block block) {
  if constexpr (type != kAnyType) {
    UNROLL for (u32 i = 0; i < count; ++i) runs[i].fetch(block(i), run);
  } else {
#define HALOQ_DECODE(name)                                                                        \
  case Type::name:                                                                                \
    if constexpr (Type::name == Type::Q8_0 || !has_unpacker(Type::name)) {                        \
      UNROLL for (u32 i = 0; i < count; ++i) runs[i].decoded = decode<Type::name>(block(i), run); \
      return;                                                                                     \
    }                                                                                             \
    break;
    switch (actual) {
      HALOQ_QUANTISED_TYPES(HALOQ_DECODE)
      default:
        break;
    }
#undef HALOQ_DECODE
    __builtin_unreachable();
  }
}

}  // namespace haloq::gpu
