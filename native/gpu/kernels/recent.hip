// Operations on a sequence's last few rows, and on blocks of its positions.
#include "recent.h"

namespace haloq::gpu {

KERNEL(convolve) {
  const u32 position = *op.positions.row<u32>(grid_x()), taps = op.taps.rows;
  float sums[kChunk / 256] = {};
  const auto column = [](u32 i) { return grid_y() * kChunk + i * 256 + thread(); };
  for (u32 tap = 0; tap < taps; ++tap) {
    const u32 back = (taps - 1 - tap) * u32(op.dilation);
    if (back > position) continue;
    const float* x = row_before(op.x, op.earlier, grid_x(), position, back);
    UNROLL for (u32 i = 0; i < kChunk / 256; ++i) {
      const u32 at = min(column(i), u32(op.x.width) - 1);
      sums[i] = fma(op.taps.row(tap)[at], x[at], sums[i]);
    }
  }
  UNROLL for (u32 i = 0; i < kChunk / 256; ++i) {
    if (column(i) < u32(op.x.width)) op.out.row(grid_x())[column(i)] = sums[i] * sigmoid(sums[i]);
  }
}

KERNEL(pool_recent) {
  const u32 position = *op.positions.row<u32>(grid_x()), ratio = op.ratio, width = op.out.width;
  float* out = op.out.row(grid_x());
  if ((position + 1) % ratio != 0) return for_columns(width, [&](u32 i) { out[i] = 0; });
  const auto item = [&](u32 place) {
    return row_before(op.x, op.earlier, grid_x(), position, ratio - 1 - place);
  };
  for_columns(width, [&](u32 i) {
    const auto gate = [&](u32 place) {
      return op.biases ? item(place)[width + i] + op.biases.row(place)[i] : 0;
    };
    float largest = -kInfinity, total = 0, sum = 0;
    ROLLED for (u32 place = 0; place < ratio; ++place) largest = max(largest, gate(place));
    ROLLED for (u32 place = 0; place < ratio; ++place) {
      const float weight = exp(gate(place) - largest);
      total += weight;
      sum += weight * item(place)[i];
    }
    out[i] = sum / total;
  });
}

KERNEL(expand_blocks) {
  const u32 seen = *op.positions.row<u32>(grid_x()) + 1, ratio = op.ratio, top = op.blocks.width;
  const u32 chosen = min(seen / ratio, top) * ratio,
            tail = u32(op.out.width) > top * ratio ? seen % ratio : 0;
  for_columns(op.out.width, [&](u32 i) {
    i32& out = op.out.row<i32>(grid_x())[i];
    // Scores that are not numbers may leave a gap in a selection.
    if (i < chosen) return void(out = max(op.blocks.row<i32>(grid_x())[i / ratio], 0) * ratio + i % ratio);
    out = i < chosen + tail ? i32(seen - tail + i - chosen) : -1;
  });
}

}  // namespace haloq::gpu
