// Products of 16 rows with 16 columns, 16 deep, in the lanes of WMMA. kernels/softmax.h says how they are
// used. Lanes l and l + 16 both have row l, and the sums of eight consecutive columns each.
#pragma once

#include "../../kernels/halves.h"

namespace haloq::gpu {

using Rows = Halves;
using Columns = Halves;

constexpr u32 kLaneRows = 1;
constexpr u32 kDenseFragments = 1;  // of entries, between two updates of the softmax

DEVICE u32 lane_row(u32) { return lane() % 16; }
constexpr u32 row_of_sum(u32) { return 0; }
DEVICE u32 column_of_sum(u32 i) { return lane() / 16 * 8 + i; }
DEVICE u32 lane_column() { return lane() % 2 * 8 + lane() % 16 / 2; }  // the one that a lane gives

template <class Combine>
DEVICE float across_row(float x, Combine combine) {
  return combine(x, from_lane_xor<16>(x));
}

DEVICE f32x8 multiply(Rows rows, Columns columns, f32x8 sums) { return wmma(columns, rows, sums); }

template <class Row>
DEVICE Rows rows_from(Row halves_of_row) {
  return halves_of_row(0);
}

DEVICE Rows load_rows(const float* const (&rows)[kLaneRows], u32 first) {
  return f32_halves(rows[0] + first);
}

DEVICE Rows sums_as_rows(f32x8 sums) {
  u32x4 own, other;
  UNROLL for (u32 i = 0; i < 4; ++i) {
    own[i] = to_halves(sums[2 * i], sums[2 * i + 1]);
    other[i] = from_lane_xor<16>(u32(own[i]));
  }
  return lane() < 16 ? join(own, other) : join(other, own);
}

DEVICE void load_sums(f32x8& sums, u32, const float* row) { sums = load<f32x8>(row + column_of_sum(0)); }
DEVICE void store_sums(float* row, u32, f32x8 sums) { store(row + column_of_sum(0), sums); }

DEVICE u32 fragment_place(u32 column, u32 depth) { return 16 * column + depth; }
DEVICE Columns load_columns(const u8* fragment) { return load<Halves>(fragment + 32 * lane_column()); }

DEVICE Columns only_first(Columns columns, i32 depth) {
  UNROLL for (i32 i = 0; i < 8; ++i) columns[i] &= depth > 2 * i + 1 ? ~0u : depth > 2 * i ? 0xffff : 0;
  return columns;
}

// Entries in shared memory, both ways round, with their rows in the order of lane_column().
struct EntryTile {
  static constexpr u32 kFragments = 1, kThreadChunks = 1;
  DEVICE static u32 own_entry() { return lane_column(); }
  DEVICE static u32 own_chunk(u32) { return thread() / 16; }

  DEVICE void put(u32 chunk, Halves halves) {
    keys_[lane() % 16][2 * chunk] = low_part(halves);
    keys_[lane() % 16][2 * chunk + 1] = high_part(halves);
    u16* column = reinterpret_cast<u16*>(values_[own_entry() / 8] + 16 * chunk) + own_entry() % 8;
    UNROLL for (u32 i = 0; i < 16; ++i) column[8 * (i % 8 * 2 + i / 8)] = halves[i / 2] >> i % 2 * 16;
  }
  DEVICE Columns keys(u32, u32 chunk) const {
    return join(keys_[lane() % 16][2 * chunk], keys_[lane() % 16][2 * chunk + 1]);
  }
  DEVICE Columns values(u32, u32 chunk) const {
    return join(values_[0][16 * chunk + lane() % 16], values_[1][16 * chunk + lane() % 16]);
  }

 private:
  u32x4 keys_[16][kFastEntryWidth / 8 + 1];
  u32x4 values_[2][kFastEntryWidth];
};

// Which word of a row of inputs stands at a place of its staged form.
DEVICE u32 staged_source(u32 place, bool) { return place; }

}  // namespace haloq::gpu
