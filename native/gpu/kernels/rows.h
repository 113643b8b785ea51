// Operations on each row by itself, as steps of fused_rows.hip.
#pragma once

#include "common.h"

namespace haloq::gpu {

DEVICE void run(const Scale& op, u32 chunk) {
  float* x = op.x.row(grid_x());
  for_columns(
      chunk, op.x.width, [&](u32 i) { return x[i]; }, [&](u32 i, float value) { x[i] = value * op.factor; });
}

DEVICE void run(const Add& op, u32 chunk) {
  float* x = op.x.row(grid_x());
  const float* y = op.y.row(op.y.rows == 1 ? 0 : grid_x());
  for_columns(
      chunk, op.x.width, [&](u32 i) { return x[i] + op.factor * y[i]; },
      [&](u32 i, float sum) { x[i] = sum; });
}

DEVICE void run(const RmsNorm& op, u32) {
  const u32 width = op.x.width;
  const float* x = op.x.row(grid_x());
  float squares = 0;
  const float* weight = op.weight ? op.weight.row(0) : x;
  prefetch_row(weight, width);
  const auto read = [&](u32 i) { return Two{x[i], weight[i]}; };
  for_row<kRowLoads>(width, [&](u32 i) { return x[i]; }, [&](u32, float value) { squares += value * value; });
  const float factor = 1 / sqrt(workgroup_sum(squares) / width + op.epsilon);
  float* out = op.out.row(grid_x());
  for_row<kRowLoads>(width, read,
                     [&](u32 i, Two both) { out[i] = both.first * factor * (op.weight ? both.second : 1); });
}

// Its columns are the pairs of all heads.
DEVICE void run(const Rotate& op, u32 chunk) {
  const u32 pairs = op.angles.width / 2, head_width = op.head_width;
  const auto place = [&](u32 i) {
    return op.x.row(grid_x()) + op.first + (i / pairs * head_width + i % pairs * 2);
  };
  const auto turned = [&](u32 i) {
    const float* angle = op.angles.row(grid_x()) + i % pairs * 2;
    const float a = place(i)[0], b = place(i)[1], cos = angle[0], sin = op.inverse ? -angle[1] : angle[1];
    return Two{a * cos - b * sin, a * sin + b * cos};
  };
  for_columns(chunk, u32(op.x.width) / head_width * pairs, turned,
              [&](u32 i, Two pair) { place(i)[0] = pair.first, place(i)[1] = pair.second; });
}

DEVICE void run(const Swiglu& op, u32 chunk) {
  const float *gate = op.gate.row(grid_x()), *up = op.up.row(grid_x());
  for_columns(
      chunk, op.out.width, [&](u32 i) { return Two{gate[i], up[i]}; },
      [&](u32 i, Two both) { op.out.row(grid_x())[i] = gated(both.first, both.second, op.limit); });
}

DEVICE void run(const SigmoidGate& op, u32 chunk) {
  float* x = op.x.row(grid_x());
  const float* gates = op.gates.row(grid_x());
  const auto read = [&](u32 i) { return Two{x[i], gates[op.gates.width == 1 ? 0 : i]}; };
  for_columns(chunk, op.x.width, read, [&](u32 i, Two both) { x[i] = both.first * sigmoid(both.second); });
}

DEVICE void run(const AddExperts& op, u32 chunk) {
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
    for_columns(chunk, op.sum.width, read, [&](u32 i, Terms terms) {
      UNROLL for (u32 j = 0; j < kAtOnce; ++j) terms.sum =
          held >> j & 1 ? terms.sum + terms.parts[j] : terms.sum;
      sum[i] = terms.sum;
    });
  }
}

}  // namespace haloq::gpu
