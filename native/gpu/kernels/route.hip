// The router.
#include "best.h"

namespace haloq::gpu {
namespace {

// ln(1 + e^x). The quotient makes up for the rounding of 1 + small.
DEVICE float softplus(float x) {
  const float small = exp(-abs(x)), sum = 1 + small;
  return max(x, 0.f) + (sum == 1 ? small : __builtin_logf(sum) * (small / (sum - 1)));
}

}  // namespace

// Grid: rows.
KERNEL(route) {
  const u32 experts = op.logits.width, used = op.ids.width;
  const float* logits = op.logits.row(grid_x());
  i32* ids = op.ids.row<i32>(grid_x());
  float largest = -kInfinity;
  if (op.scoring == Scoring::Softmax) {
    for (u32 i = thread(); i < experts; i += 256) largest = max(largest, logits[i]);
    largest = workgroup_max(largest);
  }
  const auto score = [&](u32 i) {
    return op.scoring == Scoring::Softmax ? exp(logits[i] - largest) : sqrt(softplus(logits[i]));
  };
  if (op.choose) {
    const i32 bias_row = op.bias_rows ? *op.bias_rows.row<i32>(grid_x()) : 0;
    const auto rank = [&](u32 i) { return rank_of(score(i) + (op.biases ? op.biases.row(bias_row)[i] : 0)); };
    write_best(ids, used, experts, rank, [](u32 i) { return i; });
    barrier();
  }
  for (u32 choice = thread(); choice < used; choice += 256) {
    float total = 0;
    for (u32 i = 0; i < used; ++i) total += score(ids[i]);
    op.weights.row(grid_x())[choice] = op.factor * score(ids[choice]) / (total + 1e-20f);
  }
}

}  // namespace haloq::gpu
