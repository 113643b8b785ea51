// The reader of formats/descriptor.h for a CPU: the same block of kLanes rows, one row to a lane.
#pragma once

#include "cpu/kernels/simd.h"

namespace haloq::cpu::HALOQ_ISA {

template <class Format>
class LaneReader {
 public:
  using Word = Words;
  using Float = Floats;

  // Reads nothing outside the block, which may be a matrix's last.
  INLINE LaneReader(const LaneRows& rows, i64 at) {
    Words* whole = words_ + (kHeadBytes > 0);
    if constexpr (kHeadBytes > 0) words_[0] = widen(rows.shorts_at(at)) << 8 * kPadding;
    constexpr int kStep = kWholeWords < 8 ? 4 : 8;
    UNROLL for (int next = 0; next < kWholeWords; next += kStep) {
      const int first = lesser(next, kWholeWords - kStep);
      if constexpr (kStep == 8) rows.transpose(at + kHeadBytes + 4 * first, whole + first);
      if constexpr (kStep == 4) rows.transpose_four(at + kHeadBytes + 4 * first, whole + first);
    }
    if constexpr (kTailBytes > 0) whole[kWholeWords] = widen(rows.shorts_at(at + Format::kBytes - 2));
  }

  INLINE Words word(u32 at) const { return words_[(at + kPadding) / 4]; }
  INLINE Words pair(u32 at) const { return word(at) >> (at + kPadding) % 4 * 8 & 0xffff; }
  INLINE Words byte(u32 at) const { return pair(at) & 0xff; }

  static INLINE Floats from_half(Words bits) { return from_halves(__builtin_convertvector(bits, Shorts)); }
  static INLINE Floats from_bits(Words bits) { return Floats(bits); }
  static INLINE Floats number(Words word) { return to_floats(word); }

  template <class Grid>
  static INLINE void point(Words index, Words* words) {
    const u32* table = formats::kExpanded<Grid>.words[0];
    if constexpr (Grid::kValues == 8) look_up_pairs(table, index, words);
    if constexpr (Grid::kValues == 4) *words = look_up_words(table, index);
  }

  template <class Table>
  static INLINE Words levels(Words nibbles) {
    return look_up_nibbles(Table::kLevels, nibbles);
  }

#if defined(HALOQ_AVX2) || defined(HALOQ_AVX512)
  static INLINE Words negate(Words codes, Words signs, int nibble) {
    const Words own_byte = Words(lane_numbers() % 4 * 4 + nibble / 2) * formats::kEachByte;
    return negate_bytes(codes, shuffle_bytes(signs, own_byte), 0x08040201u << nibble % 2 * 4);
  }
#endif

 private:
  static constexpr int kHeadBytes = Format::kWordsFrom, kPadding = (4 - kHeadBytes) % 4;
  static constexpr int kWholeWords = (Format::kBytes - kHeadBytes) / 4;
  static constexpr int kTailBytes = (Format::kBytes - kHeadBytes) % 4;
  static_assert(kHeadBytes <= 2 && kWholeWords >= 4 && (kTailBytes == 0 || kTailBytes == 2));

  Words words_[(kPadding + Format::kBytes + 3) / 4];
};

}  // namespace haloq::cpu::HALOQ_ISA
