// What the descriptor of a quantised weight type is made of.
//
// A descriptor derives from `Blocks`, and has one function, `read(block, run)`, which decodes 32 consecutive
// values. `block` is a reader. Its `Word` is a u32 on a GPU, and on a CPU a vector with one row's
// u32 in each lane, so one text serves both. A reader has:
//   byte(at), pair(at), word(at)    8, 16 or 32 bits of the block, as a Word
//   from_half(bits), from_bits(bits), number(word)    an F16, an F32 or a signed integer, as a Float
//   point<Grid>(index, words)       a point of a grid, with a byte for each value
//   levels<Table>(nibbles)          each byte, which is below 16, replaced by that entry of Table::kLevels
#pragma once

#include "integers.h"

// These functions are templates marked constexpr because clang then compiles them for the GPU as well.
#define HALOQ_DECODER __attribute__((always_inline)) constexpr
#define HALOQ_UNROLLED _Pragma("GCC unroll 8")

namespace haloq::formats {

constexpr int kRunValues = 32;
constexpr u32 kEachByte = 0x01010101;

// values, bytes    in a block
// words_from       the words that `read` asks for lie a multiple of four bytes from here
// scale_values     how many share a scale and a minimum: 16 or 32
// largest_code     in magnitude. With a minimum, no code is negative
template <int values, int bytes, int words_from, int scale_values, int largest_code, bool has_minimum = false>
struct Blocks {
  static constexpr int kValues = values, kBytes = bytes, kWordsFrom = words_from;
  static constexpr int kScaleValues = scale_values, kLargestCode = largest_code;
  static constexpr bool kHasMinimum = has_minimum;
  // Of every block, in a matrix that starts at a multiple of 16 bytes.
  static constexpr int kAlignment = (bytes | 16) & -(bytes | 16);
};

// Value i is scale[i / 16] * code i - minimum[i / 16]. The codes are signed bytes, the first one lowest.
template <class Word, class Float>
struct Decoded {
  Word codes[kRunValues / 4];
  Float scale[2];
  Float minimum[2];
};

template <class Reader>
using RunOf = Decoded<typename Reader::Word, typename Reader::Float>;

template <class Reader>
HALOQ_DECODER auto half_at(const Reader& block, int at) {
  return block.from_half(block.pair(at));
}

// The same field of each of four bytes.
template <class Word>
HALOQ_DECODER Word fields(Word bytes, int shift, int bits) {
  return bytes >> shift & ((1u << bits) - 1) * kEachByte;
}

// The lowest four bits, one to a byte.
template <class Word>
HALOQ_DECODER Word spread_bits(Word bits) {
  return (bits & 15) * 0x00204081 & kEachByte;
}

// Bytes below 128, each less `zero`, as signed bytes.
template <class Word>
HALOQ_DECODER Word centred(Word bytes, u32 zero) {
  if constexpr (sizeof(Word) == 4) {
    return (bytes + (128 - zero) * kEachByte) ^ 128 * kEachByte;
  } else {  // a CPU subtracts bytes, and its compiler then joins this with the offset that a panel adds
    typedef u8 Bytes __attribute__((vector_size(sizeof(Word))));
    return Word(Bytes(bytes) - u8(zero));
  }
}

// Word `i` of a run whose first 16 codes are the low nibbles of 16 bytes, and whose others the high ones.
template <class Reader>
HALOQ_DECODER auto nibbles_at(const Reader& block, int at, int i) {
  return fields(block.word(at + i % 4 * 4), i / 4 * 4, 4);
}

// Negates the codes whose bit in `signs` is set. None may be zero, which would carry into the next.
// A reader may have a quicker `negate`.
template <class Reader, class Word>
HALOQ_DECODER void apply_signs(const Reader& block, Word (&codes)[8], Word signs) {
  HALOQ_UNROLLED for (int i = 0; i < 8; ++i) {
    if constexpr (requires { block.negate(codes[i], signs, i); }) {
      codes[i] = block.negate(codes[i], signs, i);
    } else {
      const Word negative = spread_bits(signs >> 4 * i);
      codes[i] = (codes[i] ^ negative * 255) + negative;
    }
  }
}

// Each byte has seven sign bits. This adds the eighth, which makes their count even.
template <class Word>
HALOQ_DECODER Word with_parity(Word sevens) {
  Word parity = sevens ^ sevens << 4;
  parity ^= parity << 2;
  return sevens | ((parity ^ parity << 1) & 128 * kEachByte);
}

// The signs of a run, from four fields of seven bits in a row.
template <class Word>
HALOQ_DECODER Word signs_of_sevens(Word bits) {
  return with_parity((bits & 0x7f) | (bits << 1 & 0x7f00) | (bits << 2 & 0x7f0000) |
                     (bits << 3 & 0x7f000000));
}

template <class Table>
constexpr u64 eight_levels(int first) {
  u64 bytes = 0;
  for (int i = 0; i < 8; ++i) bytes |= u64{u8(Table::kLevels[first + i])} << 8 * i;
  return bytes;
}

// A grid keeps a point in 16 bits: an index into its levels for each value, the first one lowest. This is the
// same with a byte for each value.
template <class Grid>
struct alignas(16) ExpandedGrid {
  static constexpr int kPoints = sizeof Grid::kPoints / 2, kWords = Grid::kValues / 4;
  u32 words[kPoints][kWords] = {};

  constexpr ExpandedGrid() {
    constexpr int kBits = 16 / Grid::kValues;
    for (int point = 0; point < kPoints; ++point) {
      for (int i = 0; i < Grid::kValues; ++i) {
        const u32 level = Grid::kLevels[Grid::kPoints[point] >> kBits * i & ((1 << kBits) - 1)];
        words[point][i / 4] |= level << i % 4 * 8;
      }
    }
  }
};

template <class Grid>
constexpr ExpandedGrid<Grid> kExpanded;

}  // namespace haloq::formats
