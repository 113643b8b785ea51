// Operations on each row by itself.
#include "common.h"

namespace haloq::gpu {

KERNEL(scale) {
  float* x = op.x.row(grid_x());
  for_columns(op.x.width, [&](u32 i) { return x[i]; }, [&](u32 i, float value) { x[i] = value * op.factor; });
}

KERNEL(add) {
  float* x = op.x.row(grid_x());
  const float* y = op.y.row(op.y.rows == 1 ? 0 : grid_x());
  for_columns(
      op.x.width, [&](u32 i) { return x[i] + op.factor * y[i]; }, [&](u32 i, float sum) { x[i] = sum; });
}

// Grid: rows.
KERNEL(rms_norm) {
  const u32 width = op.x.width;
  const float* x = op.x.row(grid_x());
  float squares = 0;
  const float* weight = op.weight ? op.weight.row(0) : x;
  const auto read = [&](u32 i) { return Two{x[i], weight[i]}; };
  for_row<kRowLoads>(width, [&](u32 i) { return x[i]; }, [&](u32, float value) { squares += value * value; });
  const float factor = 1 / sqrt(workgroup_sum(squares) / width + op.epsilon);
  float* out = op.out.row(grid_x());
  for_row<kRowLoads>(width, read,
                     [&](u32 i, Two both) { out[i] = both.first * factor * (op.weight ? both.second : 1); });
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
  const auto place = [&](u32 i) {
    return op.x.row(grid_x()) + op.first + (i / pairs * head_width + i % pairs * 2);
  };
  const auto turned = [&](u32 i) {
    const float* angle = op.angles.row(grid_x()) + i % pairs * 2;
    const float a = place(i)[0], b = place(i)[1], cos = angle[0], sin = op.inverse ? -angle[1] : angle[1];
    return Two{a * cos - b * sin, a * sin + b * cos};
  };
  for_columns(u32(op.x.width) / head_width * pairs, turned,
              [&](u32 i, Two pair) { place(i)[0] = pair.first, place(i)[1] = pair.second; });
}

KERNEL(swiglu) {
  const float *gate = op.gate.row(grid_x()), *up = op.up.row(grid_x());
  for_columns(
      op.out.width, [&](u32 i) { return Two{gate[i], up[i]}; },
      [&](u32 i, Two both) { op.out.row(grid_x())[i] = gated(both.first, both.second, op.limit); });
}

KERNEL(add_experts) {
  constexpr u32 kAtOnce = 8;
  struct Terms {
    float sum, parts[kAtOnce];
  };
  const u32 used = op.places.width;
  float* sum = op.sum.row(grid_x());
  for (u32 first = 0; first < used; first += kAtOnce) {
    u32 rows[kAtOnce], held = 0;
    UNROLL for (u32 j = 0; j < kAtOnce; ++j) rows[j] =
        op.places.row<u32>(grid_x())[min(first + j, used - 1)] - u32(op.first);
    UNROLL for (u32 j = 0; j < kAtOnce; ++j) held |= (first + j < used && rows[j] < u32(op.parts.rows)) << j;
    if (!held) continue;
    const float* parts[kAtOnce];  // those that are not held cost only a second look at the sum
    UNROLL for (u32 j = 0; j < kAtOnce; ++j) parts[j] = held >> j & 1 ? op.parts.row(rows[j]) : sum;
    const auto read = [&](u32 i) {
      Terms terms{sum[i], {}};
      UNROLL for (u32 j = 0; j < kAtOnce; ++j) terms.parts[j] = parts[j][i];
      return terms;
    };
    for_columns(op.sum.width, read, [&](u32 i, Terms terms) {
      UNROLL for (u32 j = 0; j < kAtOnce; ++j) terms.sum =
          held >> j & 1 ? terms.sum + terms.parts[j] : terms.sum;
      sum[i] = terms.sum;
    });
  }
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
