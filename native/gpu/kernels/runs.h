// Runs of 32 weights. `fetch` only loads, so that it can go a step ahead; `unpack` makes eight F16 values.
#pragma once

#include <fragments.h>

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

// Eight byte codes, as (code - zero) * scale.
template <u32 zero>
DEVICE u32x4 scaled_codes(u32 first, u32 second, u32 scale) {
  const u32x2 a = byte_halves<zero>(first), b = byte_halves<zero>(second);
  return u32x4{multiply_halves(a[0], scale), multiply_halves(a[1], scale), multiply_halves(b[0], scale),
               multiply_halves(b[1], scale)};
}

// Eight byte codes, as (code - zero) * scale - least.
template <u32 zero = 0>
DEVICE u32x4 offset_codes(u32 first, u32 second, float scale, float least) {
  const u32x2 a = byte_halves<zero>(first), b = byte_halves<zero>(second);
  const u32 factor = both_halves(scale), offset = both_halves(-least);
  return u32x4{fma_halves(a[0], factor, offset), fma_halves(a[1], factor, offset),
               fma_halves(b[0], factor, offset), fma_halves(b[1], factor, offset)};
}

// The six-bit scale and minimum of one run of 32 in a Q4_K block, from the block's first 16 bytes.
DEVICE u32x2 q4_k_factors(u32x4 head, u32 run) {
  const u32 shift = run % 4 * 8, scale = head[1] >> shift, least = head[2] >> shift, low = head[3] >> shift;
  if (run < 4) return u32x2{scale & 63, least & 63};
  return u32x2{(low & 15) | (scale >> 2 & 48), (low >> 4 & 15) | (least >> 2 & 48)};
}

// Seven sign bits, and an eighth that makes their count even.
constexpr u32 iq2_signs(u32 seven) { return seven | (__builtin_popcount(seven) & 1) << 7; }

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
                             scale | scale << 16);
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
    const Halves own = codes >> run % 4 * 2 & 0x03030303;
    const u32 both = factors >> piece / 2 * 8;
    return offset_codes(own[2 * piece], own[2 * piece + 1], from_half(scales) * (both & 15),
                        from_half(scales >> 16) * (both >> 4 & 15));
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
    return offset_codes(own[2 * piece], own[2 * piece + 1], from_half(head[0]) * factors[0],
                        from_half(head[0] >> 16) * factors[1]);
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

// Eight F16 values an entry: the grid's 256 runs divided by 8, then the 128 patterns of signs.
struct alignas(16) Iq2Words {
  u32 words[256 + 128][4];
};

constexpr Iq2Words iq2_words() {
  constexpr u32 eighths[3] = {0x3c00, 0x4240, 0x4560};
  Iq2Words table{};
  for (u32 i = 0; i < 8; ++i) {
    const u32 shift = i % 2 * 16;
    for (u32 j = 0; j < 256; ++j)
      table.words[j][i / 2] |= eighths[formats::Iq2XxsGrid::kPoints[j] >> 2 * i & 3] << shift;
    for (u32 j = 0; j < 128; ++j) table.words[256 + j][i / 2] |= (iq2_signs(j) >> i & 1) << (15 + shift);
  }
  return table;
}

TABLE Iq2Words kIq2Words = iq2_words();

template <>
struct Run<Type::IQ2_XXS> {
  // Without copies, the signs come from the table too. Where look-ups are the limit, they are computed.
  template <u32 copies>
  struct Tables {
    static constexpr u32 kEntries = copies ? 256 * copies : 256 + 128;
    u32x4 entries[kEntries];
    DEVICE void fill(u32 threads) {
      UNROLL for (u32 first = 0; first < kEntries; first += threads) {
        const u32 i = first + thread();
        if (i < kEntries)
          entries[i] = load_weights<u32x4, 16>(
              reinterpret_cast<const u8*>(kIq2Words.words[i / (copies ? copies : 1)]));
      }
    }
  };
  u32 scale;
  u32x2 codes;
  DEVICE void fetch(const u8* block, u32 run) {
    scale = load_weights<u16, 2>(block);
    codes = load_weights<u32x2, 2>(block + 2 + 8 * run);
  }
  template <u32 copies>
  DEVICE u32x4 unpack(u32 piece, u32, const Tables<copies>& tables) const {
    const u32 factor = both_halves(from_half(scale) * (codes[1] >> 27 | 1)),
              point = codes[0] >> 8 * piece & 255;
    u32x4 out;
    if constexpr (copies == 0) {
      out = tables.entries[point] | tables.entries[256 + (codes[1] >> 7 * piece & 127)];
    } else {
      const u32 signs = formats::signs_of_sevens(u32(codes[1])) >> 8 * piece & 255;
      out = tables.entries[point * copies + lane() % copies];
      UNROLL for (u32 i = 0; i < 4; ++i) out[i] |= signs * (0x40008000u >> 2 * i) & 0x80008000;
    }
    UNROLL for (int i = 0; i < 4; ++i) out[i] = multiply_halves(out[i], factor);
    return out;
  }
};

template <>
struct Run<kAnyType> : WithoutTables {
  DecodedRun decoded;
  DEVICE u32x4 unpack(u32 piece, u32, const NoTables&) const {
    return offset_codes<128>(decoded.codes[2 * piece] ^ 0x80808080, decoded.codes[2 * piece + 1] ^ 0x80808080,
                             decoded.scale[piece / 2], decoded.minimum[piece / 2]);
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
