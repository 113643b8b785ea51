// Unpacks any weight type by its descriptor. A few types that most bytes have add a tuned unpacker.
#include "cpu/kernels/panels.h"

#include "cpu/kernels/lane_reader.h"
#if defined(HALOQ_AVX2) || defined(HALOQ_AVX512)
#include "cpu/kernels/iq2_xxs.h"
#endif

namespace haloq::cpu::HALOQ_ISA {
namespace {

constexpr int kSuperBlock = 256;
constexpr int kInSuperBlock = kSuperBlock / kBlock;

// The blocks of one vector of a panel.
struct Blocks {
  WeightBlock* first;
  ReadAhead& ahead;

  INLINE WeightBlock& begin(int index) const {
    ahead.step();
    return first[index * kPanelVectors];
  }
};

INLINE Words byte_of(const Words* words, int index) { return words[index / 4] >> index % 4 * 8 & 0xff; }

template <Type kType>
INLINE void unpack(Blocks out, const LaneRows& rows, i64 at) {
  typedef u8 Bytes __attribute__((vector_size(4 * kLanes)));
  using Described = Format<kType>;
  constexpr Coding kCoding = coding_of<kType>();
  constexpr u8 kOffset = kCoding == Coding::Full      ? kFullOffset
                         : kCoding == Coding::Centred ? 64
                         : Described::kHasMinimum     ? 0
                                                      : Described::kLargestCode;
  static_assert(kCoding == Coding::Full || Described::kLargestCode + kOffset < 128);
  const LaneReader<Described> reader(rows, at);
  const auto unpack_run = [&](u32 index) __attribute__((always_inline)) {
    const auto run = Described::read(reader, index);
    WeightBlock& block = out.begin(index);
    UNROLL for (int i = 0; i < 8; ++i) block.codes[i] = Words(Bytes(run.codes[i]) + kOffset);
    UNROLL for (int half = 0; half < 2; ++half) {
      if (half == 0 || kCoding == Coding::Split) block.scale[half] = run.scale[half];
      if (kCoding != Coding::Affine && kCoding != Coding::Split) continue;
      block.minimum[half] = Described::kHasMinimum ? run.minimum[half] : run.scale[half] * float{kOffset};
    }
  };
  // Unrolling makes offsets and shifts constants, but takes long to compile, so only the usual types get it.
  constexpr u32 kRuns = Described::kValues / kBlock;
  if constexpr (kLanes > 4 && (kType == Type::Q4_K || kType == Type::Q5_K || kType == Type::Q6_K)) {
    UNROLL for (u32 index = 0; index < kRuns; ++index) unpack_run(index);
  } else {
    ROLLED for (u32 index = 0; index < kRuns; ++index) unpack_run(index);
  }
}

template <>
INLINE void unpack<Type::Q8_0>(Blocks out, const LaneRows& rows, i64 at) {
  read_q8_0(out.begin(0), rows, at);
}

// A code times its small scale is at most 45, so the two are joined here.
template <>
INLINE void unpack<Type::Q2_K>(Blocks out, const LaneRows& rows, i64 at) {
  typedef u16 Pairs __attribute__((vector_size(4 * kLanes)));
  const Floats scale = from_halves(rows.shorts_at(at + 80)), minimum = from_halves(rows.shorts_at(at + 82));
  Words small[8], codes[8];
  rows.transpose(at, small);
  UNROLL for (int index = 0; index < kInSuperBlock; ++index) {
    if (index % 4 == 0) rows.transpose(at + 16 + 8 * index, codes);
    WeightBlock& block = out.begin(index);
    block.scale[0] = scale;
    UNROLL for (int half = 0; half < 2; ++half) {
      const Words both = byte_of(small, 2 * index + half);
      const Pairs factor = Pairs((both | both << 16) & 0x000f000f);
      block.minimum[half] = minimum * to_floats(both >> 4);
      UNROLL for (int i = 4 * half; i < 4 * half + 4; ++i) {
        block.codes[i] = Words(Pairs(codes[i] >> index % 4 * 2 & 3 * kEachByte) * factor);
      }
    }
  }
}

#if defined(HALOQ_AVX2) || defined(HALOQ_AVX512)
template <>
INLINE void unpack<Type::IQ2_XXS>(Blocks out, const LaneRows& rows, i64 at) {
  const Floats scale = from_halves(rows.shorts_at(at)) * 0.125f;
  for (int first = 0; first < kInSuperBlock; first += 4) {
    Words words[8];
    rows.transpose(at + 2 + 8 * first, words);
    UNROLL for (int i = 0; i < 4; ++i) {
      WeightBlock& block = out.begin(first + i);
      block.scale[0] = scale * to_floats(words[2 * i + 1] >> 27 | 1);
      expand_iq2_xxs(block, words[2 * i], words[2 * i + 1]);
    }
  }
}
#endif

template <Type kType>
__attribute__((noinline)) void unpack_all(WeightBlock* panel, const PanelRows& rows, i64 first, i64 columns,
                                          ReadAhead& shared_ahead) {
  ReadAhead ahead = shared_ahead;
  for (i64 column = 0; column < columns; column += block_values(kType)) {
    ROLLED for (int vector = 0; vector < kPanelVectors; ++vector) {
      unpack<kType>({panel + column / kBlock * kPanelVectors + vector, ahead}, rows.vectors[vector],
                    row_bytes(kType, first + column));
    }
  }
  shared_ahead = ahead;
}

void dequantise(float* panel, const WeightBlock& block, Coding coding) {
  const bool has_minimum = coding == Coding::Affine || coding == Coding::Split;
  const u32 to_signed = coding == Coding::Full ? kFullOffset * kEachByte : 0;
  for (int column = 0; column < kBlock; ++column) {
    const int half = column / 16;
    const Ints code = Ints((block.codes[column / 4] ^ to_signed) << (24 - column % 4 * 8)) >> 24;
    const Floats value = block.scale[coding == Coding::Split ? half : 0] *
                         to_floats(code - (coding == Coding::Centred ? 64 : 0));
    store(panel + column * kPanelRows, has_minimum ? value - block.minimum[half] : value);
  }
}

// 32 bytes of each row.
INLINE void transpose_floats(float* panel, const LaneRows& rows, Type type, i64 at) {
  Words words[8];
  rows.transpose(at, words);
  UNROLL for (int i = 0; i < 8; ++i) {
    if (type == Type::F32) {
      store(panel + i * kPanelRows, words[i]);
    } else if (type == Type::BF16) {
      store(panel + 2 * i * kPanelRows, words[i] << 16);
      store(panel + (2 * i + 1) * kPanelRows, words[i] & 0xffff0000);
    } else {
      store(panel + 2 * i * kPanelRows, from_halves(__builtin_convertvector(words[i], Shorts)));
      store(panel + (2 * i + 1) * kPanelRows, from_halves(__builtin_convertvector(words[i] >> 16, Shorts)));
    }
  }
}

template <Type kType>
void unpack_plain(float* panel, const PanelRows& rows, i64 first, i64 columns, ReadAhead& ahead) {
  constexpr i64 kValueBytes = row_bytes(kType, 1), kStep = 32 / kValueBytes;
  for (i64 column = 0; column < columns; column += kStep) {
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      if (column % kBlock == 0) ahead.step();
      float* out = panel + column * kPanelRows + vector * kLanes;
      const i64 at = (first + column) * kValueBytes;
      if (column + kStep <= columns) {
        transpose_floats(out, rows.vectors[vector], kType, at);
        continue;
      }
      u8 padded[kLanes][32] = {};
      LaneRows ends;
      for (int lane = 0; lane < kLanes; ++lane) {
        std::memcpy(padded[lane], rows.vectors[vector].row[lane] + at, (columns - column) * kValueBytes);
        ends.row[lane] = padded[lane];
      }
      transpose_floats(out, ends, kType, 0);
    }
  }
}

// Twice the value of each byte's low nibble, plus 64.
INLINE Words centred_e2m1(Words nibbles) {
  typedef i8 Bytes __attribute__((vector_size(4 * kLanes)));
  const Bytes magnitude = Bytes(nibbles & 7 * kEachByte);
  const Bytes doubled = magnitude + (magnitude > 4 ? magnitude - 4 : 0) + (magnitude == 7 ? Bytes{} + 2 : 0);
  return Words(Bytes(nibbles & 8 * kEachByte) != 0 ? 64 - doubled : 64 + doubled);
}

// Half of 2^(code - 127). Codes below 2 belong to blocks of zeros.
INLINE Floats half_e8m0(Words code) { return Floats((greater(code, Words(splat(1))) - 1) << 23); }

}  // namespace

void unpack_blocks(WeightBlock* panel, const PanelRows& rows, Type type, i64 first, i64 columns,
                   ReadAhead& ahead) {
  with_quantised(type, [&](auto constant) { unpack_all<constant()>(panel, rows, first, columns, ahead); });
}

void unpack_floats(float* panel, const PanelRows& rows, Type type, i64 first, i64 columns, ReadAhead& ahead) {
  if (type == Type::F32) return unpack_plain<Type::F32>(panel, rows, first, columns, ahead);
  if (type == Type::F16) return unpack_plain<Type::F16>(panel, rows, first, columns, ahead);
  if (type == Type::BF16) return unpack_plain<Type::BF16>(panel, rows, first, columns, ahead);
  WeightBlock blocks[kInSuperBlock * kPanelVectors];
  for (i64 column = 0; column < columns; column += kSuperBlock) {
    const i64 count = lesser<i64>(kSuperBlock, columns - column);
    unpack_blocks(blocks, rows, type, first + column, count, ahead);
    for (int i = 0; i < count / kBlock * kPanelVectors; ++i) {
      dequantise(panel + (column + i / kPanelVectors * kBlock) * kPanelRows + i % kPanelVectors * kLanes,
                 blocks[i], coding_of(type));
    }
  }
}

void unpack_index_keys(WeightBlock* panel, const PanelRows& rows, i64 width) {
  for (i64 index = 0; index < width / kBlock; index += 2) {
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      Words nibbles[8];
      rows.vectors[vector].transpose(16 * index, nibbles);
      const Words scales = widen(rows.vectors[vector].shorts_at(width / 2 + index));
      UNROLL for (int second = 0; second < 2; ++second) {
        WeightBlock& block = panel[(index + second) * kPanelVectors + vector];
        block.scale[0] = half_e8m0(byte_of(&scales, second));
        UNROLL for (int i = 0; i < 8; ++i) block.codes[i] =
            centred_e2m1(nibbles[4 * second + i % 4] >> i / 4 * 4);
      }
    }
  }
}

void unpack_index_query(InputBlock* out, const u8* row, i64 width) {
  for (i64 index = 0; index < width / kBlock; ++index) {
    Ints sums{};
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      const Ints codes = Ints(centred_e2m1(widen(row + 16 * index + i % 16) >> i / 16 * 4) & 0xff) - 64;
      store_bytes(out[index].codes + i, codes);
      sums += codes;
    }
    out[index].scale = half_e8m0(Words(splat(i32{row[width / 2 + index]})))[0];
    out[index].sum_by_minus_128 = -128 * total(sums);
  }
}

void quantise(InputBlock* out, const float* x, i64 width) {
  constexpr int kVectors = kBlock / kLanes;
  for (; width > 0; width -= kBlock, x += kBlock, ++out) {
    // Compared as integers, a NaN is the largest, so it reaches the scale and the result.
    Ints magnitudes{};
    UNROLL for (int i = 0; i < kVectors; ++i) magnitudes =
        greater(magnitudes, load<Ints>(x + i * kLanes) & 0x7fffffff);
    const float peak = __builtin_bit_cast(float, largest(magnitudes)), scale = peak * (1 / 127.0f);
    const float inverse = peak > 1e-30f ? 127 / peak : 0;
    // Both halves' sums travel in one word: each is within 16 bits.
    Words sums{};
    UNROLL for (int i = 0; i < kVectors; ++i) {
      const Ints codes =
          Ints(Words(fma(load<Floats>(x + i * kLanes), splat(inverse), splat(kRounder))) << 24) >> 24;
      store_bytes(out->codes + i * kLanes, codes);
      sums += Words(codes) << (i < kVectors / 2 ? 0 : 16);
    }
    const i32 both = total(Ints(sums)), first = static_cast<short>(both), second = (both - first) >> 16;
    out->scale = scale;
    out->sum_by_minus_128 = -128 * (first + second);
    out->negated_half_sums[0] = -first * scale;
    out->negated_half_sums[1] = -second * scale;
  }
}

}  // namespace haloq::cpu::HALOQ_ISA
