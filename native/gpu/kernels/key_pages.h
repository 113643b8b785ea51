// A page holds the keys and then the values, each as [head][16 entries][16 columns] fragments that load
// straight into products.
#pragma once

#include <fragments.h>

namespace haloq::gpu {

constexpr u32 kTile = kKeyTile;
constexpr u32 kFragmentValues = 256;

// These count values from the start of a page.
DEVICE u32 fragment_start(u32 head_width, u32 head, u32 entry, u32 column) {
  return (head * kTile + entry % kTile / 16 * 16) * head_width + column / 16 * kFragmentValues;
}
DEVICE u32 values_start(const Pages& cache) { return u32(cache.width) / 2 * kTile; }
DEVICE u32 key_place(u32 head_width, u32 head, u32 entry, u32 column) {
  return fragment_start(head_width, head, entry, column) + fragment_place(entry % 16, column % 16);
}
DEVICE u32 value_place(const Pages& cache, u32 head_width, u32 head, u32 entry, u32 column) {
  return values_start(cache) + fragment_start(head_width, head, entry, column) +
         fragment_place(column % 16, entry % 16);
}

DEVICE void run(const StoreKeys& op, u32 chunk) {
  const u32 entry = *op.positions.row<u32>(grid_x()), head_width = op.head_width;
  u8* page = page_of(op.cache, *op.cache.owners.row<i32>(grid_x()), entry / kTile);
  const auto put = [&](u32 place, float value) {
    if (op.cache.type == Type::F32) return store(page + 4 * place, value);
    store<u16>(page + 2 * place, to_halves(clamp(value, kLargestHalf), 0));
  };
  for_columns(
      chunk, op.keys.width, [&](u32 i) { return Two{op.keys.row(grid_x())[i], op.values.row(grid_x())[i]}; },
      [&](u32 i, Two both) {
        put(key_place(head_width, i / head_width, entry, i % head_width), both.first);
        put(value_place(op.cache, head_width, i / head_width, entry, i % head_width), both.second);
      });
}

}  // namespace haloq::gpu
