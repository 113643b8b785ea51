// Operations on each row by itself.
#include "common.h"

namespace haloq::gpu {

KERNEL(scale) {
  float* x = op.x.row(grid_x());
  for_columns(op.x.width, [&](u32 i) { x[i] *= op.factor; });
}

KERNEL(add) {
  float* x = op.x.row(grid_x());
  const float* y = op.y.row(op.y.rows == 1 ? 0 : grid_x());
  for_columns(op.x.width, [&](u32 i) { x[i] += op.factor * y[i]; });
}

// Grid: rows.
KERNEL(rms_norm) {
  const u32 width = op.x.width;
  const float* x = op.x.row(grid_x());
  float squares = 0;
  for (u32 first = thread(); first < width; first += 1024) {
    UNROLL for (u32 i = first; i < first + 1024; i += 256) {
      const float value = x[min(i, width - 1)];
      squares += i < width ? value * value : 0;
    }
  }
  const float factor = 1 / sqrt(workgroup_sum(squares) / width + op.epsilon);
  float* out = op.out.row(grid_x());
  for (u32 i = thread(); i < width; i += 256) out[i] = x[i] * factor * (op.weight ? op.weight.row(0)[i] : 1);
}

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

// Its columns are the pairs of all heads.
KERNEL(rotate) {
  const u32 pairs = op.angles.width / 2, head_width = op.head_width;
  for_columns(u32(op.x.width) / head_width * pairs, [&](u32 i) {
    float* x = op.x.row(grid_x()) + op.first + (i / pairs * head_width + i % pairs * 2);
    const float* angle = op.angles.row(grid_x()) + i % pairs * 2;
    const float a = x[0], b = x[1], cos = angle[0], sin = op.inverse ? -angle[1] : angle[1];
    x[0] = a * cos - b * sin;
    x[1] = a * sin + b * cos;
  });
}

KERNEL(swiglu) {
  const float *gate = op.gate.row(grid_x()), *up = op.up.row(grid_x());
  for_columns(op.out.width, [&](u32 i) { op.out.row(grid_x())[i] = gated(gate[i], up[i], op.limit); });
}

// Its rows are the moves. The first move to a row makes them all.
KERNEL(add_rows) {
  const auto target = [&](u32 move) { return op.moves.row<i32>(move)[0]; };
  if (grid_x() > 0 && target(grid_x() - 1) == target(grid_x())) return;
  u32 end = grid_x() + 1;
  while (end < u32(op.moves.rows) && target(end) == target(grid_x())) ++end;
  float* sum = op.sum.row(target(grid_x()));
  for_columns(op.sum.width, [&](u32 i) {
    float total = sum[i];
    for (u32 move = grid_x(); move < end; ++move) total += op.parts.row(op.moves.row<i32>(move)[1])[i];
    sum[i] = total;
  });
}

KERNEL(pool) {
  const i32* group = op.groups.row<i32>(grid_x());
  const u32 width = op.out.width, ratio = op.ratio, own_half = op.values.width - width;
  const u32 first = own_half && group[1] >= 0 ? 0 : ratio;
  for_columns(width, [&](u32 column) {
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
