// Products of 16 rows with 16 columns, 16 deep, in the lanes of `mma`. kernels/softmax.h says how they are
// used. Four lanes share rows l / 4 and l / 4 + 8. Of each, a lane has the sums of two pairs of columns.
#pragma once

#include "../../kernels/halves.h"

namespace haloq::gpu {

using Rows = u32x4;
using Columns = u32x4;  // two words of each of two columns

constexpr u32 kLaneRows = 2;
constexpr u32 kDenseFragments = 4;  // of entries, between two updates of the softmax

DEVICE u32 lane_row(u32 r) { return lane() / 4 + 8 * r; }
constexpr u32 row_of_sum(u32 i) { return i / 2 % 2; }
DEVICE u32 column_of_sum(u32 i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

template <class Combine>
DEVICE float across_row(float x, Combine combine) {
  x = combine(x, from_lane_xor<1>(x));
  return combine(x, from_lane_xor<2>(x));
}

DEVICE f32x8 multiply(Rows rows, Columns columns, f32x8 sums) {
  float each[8];
  UNROLL for (u32 i = 0; i < 8; ++i) each[i] = sums[i];
  mma(each, rows, columns[0], columns[1]);
  mma(each + 4, rows, columns[2], columns[3]);
  UNROLL for (u32 i = 0; i < 8; ++i) sums[i] = each[i];
  return sums;
}

template <class Row>
DEVICE Rows rows_from(Row halves_of_row) {
  // A plain choice would become an index, and put the words in memory.
  const auto either = [](u32 first, u32 second, u32 bit) {
    return pick_bytes(second, first, lane() & bit ? 0x07060504 : 0x03020100);
  };
  Rows rows;
  UNROLL for (u32 r = 0; r < 2; ++r) {
    const Halves all = halves_of_row(r);
    UNROLL for (u32 i = 0; i < 8; i += 4) {
      rows[r + i / 2] = either(either(all[i], all[i + 1], 1), either(all[i + 2], all[i + 3], 1), 2);
    }
  }
  return rows;
}

DEVICE Rows load_rows(const float* const (&rows)[kLaneRows], u32 first) {
  Rows out;
  UNROLL for (u32 i = 0; i < 4; ++i) {
    const float* pair = rows[i % 2] + first + column_of_sum(2 * i);
    out[i] = to_halves(clamp(pair[0], kLargestHalf), clamp(pair[1], kLargestHalf));
  }
  return out;
}

DEVICE Rows sums_as_rows(f32x8 sums) {
  Rows rows;
  UNROLL for (u32 i = 0; i < 4; ++i) rows[i] = to_halves(sums[2 * i], sums[2 * i + 1]);
  return rows;
}

DEVICE void load_sums(f32x8& sums, u32 r, const float* row) {
  UNROLL for (u32 i = 0; i < 8; ++i) {
    if (row_of_sum(i) == r) sums[i] = row[column_of_sum(i)];
  }
}

DEVICE void store_sums(float* row, u32 r, f32x8 sums) {
  UNROLL for (u32 i = 2 * r; i < 8; i += 4) {
    store(row + column_of_sum(i), u32x2{bits_of(sums[i]), bits_of(sums[i + 1])});
  }
}

// In lane order, so that a wave reads a fragment with one load.
DEVICE u32 fragment_place(u32 column, u32 depth) {
  return 8 * (column % 8 * 4 + depth % 8 / 2) + 2 * (column / 8 * 2 + depth / 8) + depth % 2;
}
DEVICE Columns load_columns(const u8* fragment) { return load_aligned<u32x4, 16>(fragment + 16 * lane()); }

DEVICE Columns only_first(Columns columns, i32 depth) {
  UNROLL for (u32 i = 0; i < 4; ++i) {
    const i32 left = depth - i32(column_of_sum(i % 2 * 4));
    columns[i] &= left > 1 ? ~0u : left > 0 ? 0xffff : 0;
  }
  return columns;
}

// Entries in shared memory. The odd length of a row spreads a matrix over the banks.
struct EntryTile {
  static constexpr u32 kFragments = 2, kThreadChunks = 4;
  DEVICE static u32 own_entry() { return thread() / 8; }
  DEVICE static u32 own_chunk(u32 i) { return thread() % 8 + 8 * i; }

  DEVICE void put(u32 chunk, Halves halves) {
    rows_[own_entry()][2 * chunk] = low_part(halves);
    rows_[own_entry()][2 * chunk + 1] = high_part(halves);
  }
  DEVICE Columns keys(u32 fragment, u32 chunk) const {
    return load_matrices<false>(
        &rows_[16 * fragment + lane() / 16 * 8 + lane() % 8][2 * chunk + lane() / 8 % 2]);
  }
  DEVICE Columns values(u32 fragment, u32 chunk) const {
    return load_matrices<true>(&rows_[16 * fragment + lane() % 16][2 * chunk + lane() / 16]);
  }

 private:
  u32x4 rows_[16 * kFragments][kFastEntryWidth / 8 + 1];
};

// Which word of a row of inputs stands at a place of its staged form. A lane unpacks a whole run of weights,
// and each `mma` takes a little from four lanes: so the words of each four runs take turns.
// In a narrow product a lane loads its own four words at once, so there it is fours that take turns.
DEVICE u32 staged_source(u32 place, bool narrow) {
  const u32 run = (narrow ? place / 4 : place) % 4,
            word = place % 64 / 16 * 4 + (narrow ? place : place / 4) % 4;
  return place / 64 * 64 + 16 * run + word;
}

}  // namespace haloq::gpu
