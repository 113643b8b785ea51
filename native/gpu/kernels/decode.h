// Decodes runs of 32 weights straight from memory, by their type's descriptor.
#pragma once

#include "common.h"

namespace haloq::gpu {

template <class Grid>
TABLE formats::ExpandedGrid<Grid> kGrid = formats::kExpanded<Grid>;

// The reader of formats/descriptor.h for one block. It promises no more alignment than the block has, so the
// compiler splits a load where the machine needs that. To read from elsewhere, derive from it and hide a
// function.
template <int kAlignment>
struct BlockReader {
  using Word = u32;
  using Float = float;

  const u8* data;

  DEVICE u32 byte(int at) const { return data[at]; }
  DEVICE u32 pair(int at) const { return load<u16>(at); }
  DEVICE u32 word(int at) const { return load<u32>(at); }

  static DEVICE float from_half(u32 bits) { return gpu::from_half(bits); }
  static DEVICE float from_bits(u32 bits) { return float_of(bits); }
  static DEVICE float number(u32 word) { return i32(word); }

  template <class Grid>
  static DEVICE void point(u32 index, u32* words) {
    UNROLL for (int i = 0; i < Grid::kValues / 4; ++i) words[i] = kGrid<Grid>.words[index][i];
  }

  template <class Table>
  static DEVICE u32 levels(u32 nibbles) {
    constexpr u64 low = formats::eight_levels<Table>(0), high = formats::eight_levels<Table>(8);
    const u32 within = nibbles & 0x07070707, upper = (nibbles >> 3 & formats::kEachByte) * 255;
    return (pick_bytes(high >> 32, u32(high), within) & upper) |
           (pick_bytes(low >> 32, u32(low), within) & ~upper);
  }

 private:
  template <class T>
  DEVICE T load(int at) const {
    constexpr int kPromised = kAlignment < sizeof(T) ? kAlignment : sizeof(T);
    T value;
    __builtin_memcpy(&value, __builtin_assume_aligned(data + at, kPromised), sizeof value);
    return value;
  }
};

using DecodedRun = formats::Decoded<u32, float>;

// Run `run` of a block, which has Format<type>::kValues / 32 of them.
template <Type type>
DEVICE DecodedRun decode(const u8* block, int run) {
  return Format<type>::read(BlockReader<Format<type>::kAlignment>{block}, run);
}

// The same by its place in a row.
template <Type type>
DEVICE DecodedRun decode_in_row(const u8* row, u32 run) {
  constexpr u32 kRuns = Format<type>::kValues / 32;
  return decode<type>(row + run / kRuns * Format<type>::kBytes, run % kRuns);
}

}  // namespace haloq::gpu
