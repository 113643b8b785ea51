// A panel is a few rows of a weight matrix, unpacked so that each lane holds one of them. Whatever the format
// and however many inputs it meets, an output is then one chain of additions in the order of the columns.
#pragma once

#include "cpu/kernels/maths.h"

namespace haloq::cpu::HALOQ_ISA {

constexpr int kPanelVectors = 2;
constexpr int kPanelRows = kPanelVectors * kLanes;
constexpr int kBlock = 32;
using formats::kEachByte;

// How a block's codes stand for weights.
enum class Coding {
  Full,     // scale[0] * code, with any signed code plus kFullOffset
  Centred,  // scale[0] * (code - 64)
  Affine,   // scale[0] * code - minimum[half]
  Split,    // scale[half] * code - minimum[half]
};

template <Type kType>
constexpr Coding coding_of() {
  using Described = Format<kType>;
  if (kType == Type::Q2_K) return Coding::Affine;  // its unpacker joins the small scales to the codes
  if (Described::kScaleValues < kBlock) return Coding::Split;
  if (Described::kHasMinimum) return Coding::Affine;
  return Described::kLargestCode < 64 ? Coding::Centred : Coding::Full;
}

// Calls work(std::integral_constant<Type, type>) for a quantised type.
template <class Work>
INLINE auto with_quantised(Type type, const Work& work) {
#define CALL(name) \
  if (type == Type::name) return work(std::integral_constant<Type, Type::name>{});
  HALOQ_QUANTISED_TYPES(CALL)
#undef CALL
  __builtin_trap();
}

inline Coding coding_of(Type type) {
  return with_quantised(type, [](auto constant) { return coding_of<constant()>(); });
}

// kBlock columns of kLanes rows. A panel has kPanelVectors of these for its first columns, then for the next.
struct WeightBlock {
  Words codes[kBlock / 4];
  Floats scale[2];
  Floats minimum[2];
};

// f16 scale, 32 signed codes. Inline, so that a block that is used once can stay in registers.
INLINE void read_q8_0(WeightBlock& block, const LaneRows& rows, i64 at) {
  Words codes[8];
  rows.transpose(at + 2, codes);
  UNROLL for (int i = 0; i < 8; ++i) block.codes[i] = codes[i] ^ kFullOffset * kEachByte;
  block.scale[0] = from_halves(rows.shorts_at(at));
}

// kBlock values of one input row.
struct InputBlock {
  i8 codes[kBlock];
  float scale;
  i32 sum_by_minus_128;  // cancels the offset of weight codes
  float negated_half_sums[2];
};

struct PanelRows {
  LaneRows vectors[kPanelVectors];

  // Past `count` the last row repeats, so a ragged panel reads only what exists.
  template <class RowAt>
  INLINE PanelRows(i64 count, const RowAt& row_at) {
    for (int i = 0; i < kPanelRows; ++i)
      vectors[i / kLanes].row[i % kLanes] = row_at(lesser<i64>(i, count - 1));
  }
};

// Pulls the next panel from memory a little at each step of the work on this one, so that the two overlap.
class ReadAhead {
 public:
  ReadAhead() = default;
  ReadAhead(const u8* from, i64 bytes, i64 steps)
      : next_(reinterpret_cast<u64>(from)),
        lines_(ceil_div(bytes, 64 * steps)),
        stride_(lines_ ? ceil_div(bytes, lines_ * steps) : 0) {}

  INLINE void step() {
    for (int line = 0; line < lines_; ++line, next_ += stride_) prefetch(next_);
  }

 private:
  u64 next_ = 0;
  int lines_ = 0;
  int stride_ = 0;
};

// Unpack `columns` columns from `first` on, both multiples of the type's block, stepping `ahead` for each
// WeightBlock.
void unpack_blocks(WeightBlock* panel, const PanelRows& rows, Type type, i64 first, i64 columns,
                   ReadAhead& ahead);
// The same to floats, [column][kPanelRows]. `first` is a multiple of 256, and the panel has room for whole
// blocks.
void unpack_floats(float* panel, const PanelRows& rows, Type type, i64 first, i64 columns, ReadAhead& ahead);
// Whole rows of E2M1_32, and one such row as inputs. Both are exact.
void unpack_index_keys(WeightBlock* panel, const PanelRows& rows, i64 width);
void unpack_index_query(InputBlock* out, const u8* row, i64 width);

void quantise(InputBlock* out, const float* x, i64 width);

}  // namespace haloq::cpu::HALOQ_ISA
