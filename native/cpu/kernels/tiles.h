// The two inner products that all the heavy kernels are made of.
#pragma once

#include "cpu/kernels/panels.h"

namespace haloq::cpu::HALOQ_ISA {

constexpr int kFloatTileRows = 6;

// Where a product goes. With `resume` it continues the sums that are there, as if never interrupted.
struct Sums {
  float* data;
  i64 stride;
  i64 rows;
  i64 columns;
  bool resume;
};

// sums[i][j] = the sum over blocks of x[i] . panel[j], for up to kPanelRows columns. Steps `ahead` for each
// block of each kIntegerTileRows rows.
void multiply_blocks(const Sums& sums, const InputBlock* x, i64 x_stride, const WeightBlock* panel,
                     i64 blocks, Coding coding, ReadAhead& ahead);

// The same sums for one input row and Q8_0 weights as they are stored: no second row would pay for a panel.
void multiply_row_q8_0(float* out, i64 count, const InputBlock* x, const PanelRows& rows, i64 blocks,
                       ReadAhead ahead);

// Element (i, k) is at data[i * row_stride + k * step].
struct Factors {
  const float* data;
  i64 row_stride;
  i64 step = 1;
};

// sums[i][j] = the sum over k of a[i][k] * b[k][j]. The rows of `b` are readable up to a whole vector.
void multiply_floats(const Sums& sums, const Factors& a, const float* b, i64 b_stride, i64 depth);
// The same with F16. As it goes through `b`, it pulls from memory what lies `ahead_bytes` further on.
void multiply_floats(const Sums& sums, const Factors& a, const u16* b, i64 b_stride, i64 depth,
                     i64 ahead_bytes);

}  // namespace haloq::cpu::HALOQ_ISA
