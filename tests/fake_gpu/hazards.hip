// The two patterns that clang has miscompiled, by moving an instruction that reads other lanes into a branch
// that only some lanes take. They borrow the names of real kernels, so that the back end can launch them.
#include "../../native/gpu/kernels/halves.h"

namespace haloq::gpu {

// Each wave's first value becomes the sum of the wave's values.
KERNEL(gelu) {
  float* x = op.x.row(grid_x());
  const float sum = wave_sum(x[thread()]);
  if (lane() == 0) x[thread()] = sum;
}

// Of x, which is 16 by 16, the first `factor` columns become those of x times its transpose.
KERNEL(scale) {
  if (grid_x() > 0 || wave() > 0) return;
  const Halves row = f32_halves(op.x.row(lane() % 16));
  const f32x8 sums = wmma(row, row, f32x8{});
  if (lane() % 16 < op.factor) {
    UNROLL for (u32 i = 0; i < 8; ++i) op.x.row(2 * i + lane() / 16)[lane() % 16] = sums[i];
  }
}

}  // namespace haloq::gpu
