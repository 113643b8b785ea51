// Operations on each row by itself.
#include "common.h"

namespace haloq::gpu {

// Grid: rows.
KERNEL(layer_norm) {
  const u32 width = op.x.width;
  const float *x = op.x.row(grid_x()), *weight = op.weight.row(0), *bias = op.bias.row(0);
  float sum = 0, squares = 0;
  for (u32 i = thread(); i < width; i += 256) sum += x[i];
  const float mean = workgroup_sum(sum) / width;
  for (u32 i = thread(); i < width; i += 256) squares += (x[i] - mean) * (x[i] - mean);
  const float factor = 1 / sqrt(workgroup_sum(squares) / width + op.epsilon);
  for (u32 i = thread(); i < width; i += 256)
    op.out.row(grid_x())[i] = (x[i] - mean) * factor * weight[i] + bias[i];
}

// (1 + erf(x / sqrt(2))) / 2 within 2e-7, by formula 7.1.26 of Abramowitz and Stegun.
static DEVICE float normal_distribution(float x) {
  const float t = 1 / (1 + 0.3275911f * 0.70710678f * abs(x));
  const float series =
      fma(fma(fma(fma(1.061405429f, t, -1.453152027f), t, 1.421413741f), t, -0.284496736f), t, 0.254829592f);
  const float tail = 0.5f * series * t * exp(-0.5f * x * x);
  return x < 0 ? tail : 1 - tail;
}

KERNEL(gelu) {
  for_columns(op.x.width, [&](u32 i) {
    float& x = op.x.row(grid_x())[i];
    x *= op.approximate ? sigmoid(1.59576912f * x * (1 + 0.044715f * x * x)) : normal_distribution(x);
  });
}

KERNEL(pool) {
  const i32* group = op.groups.row<i32>(grid_x());
  const u32 width = op.out.width, ratio = op.ratio, own_half = op.values.width - width;
  const u32 first = own_half && group[1] >= 0 ? 0 : ratio;
  for_columns(width, [&](u32 column) {
    if (group[0] < 0) return void(op.out.row(grid_x())[column] = 0);
    // Items below `ratio` are the previous group's.
    const auto item = [&](const View& rows, u32 i) {
      return i < ratio ? rows.row(group[1] + i)[column] : rows.row(group[0] + i - ratio)[own_half + column];
    };
    float largest = -kInfinity, total = 0, sum = 0;
    for (u32 i = first; i < 2 * ratio; ++i) largest = max(largest, item(op.gates, i));
    for (u32 i = first; i < 2 * ratio; ++i) {
      const float weight = exp(item(op.gates, i) - largest);
      total += weight;
      sum += weight * item(op.values, i);
    }
    op.out.row(grid_x())[column] = sum / total;
  });
}

}  // namespace haloq::gpu
