// Turns a row into the input of a product.
#pragma once

#include <fragments.h>

namespace haloq::gpu {

template <class Value>
DEVICE void stage(const Stage& op, u32 part, Value value) {
  const u32 width = op.x.width, row = part * u32(op.x.rows) + grid_x();
  if (op.out.type == Type::F32) {
    for (u32 i = thread(); i < width; i += 256) op.out.row(row)[i] = value(i);
    return;
  }
  float largest = 0;
  for_row<2 * kRowLoads>(width, value, [&](u32, float own) { largest = max(largest, abs(own)); });
  // The largest value lands between 2^14 and 2^15.
  const u32 exponent = min(max(bits_of(workgroup_max(largest)) >> 23, 15u), 254u);
  const float factor = float_of((268 - exponent) << 23);
  if (thread() == 0) op.scales[row] = float_of((exponent - 14) << 23);
  const auto word_at = [&](u32 place) {
    const u32 first = 2 * staged_source(place), safe = min(first, width - 2);
    const u32 word = to_halves(value(safe) * factor, value(safe + 1) * factor);
    return first < width ? word : 0;
  };
  for_row<kRowLoads>(u32(op.out.width) / 2, word_at,
                     [&](u32 i, u32 word) { op.out.row<u32>(row)[i] = word; });
}

DEVICE void run(const Stage& op, u32 part) {
  const float* x = op.x.row(grid_x()) + part * op.x.width;
  stage(op, part, [&](u32 i) { return x[i]; });
}

}  // namespace haloq::gpu
