// The hyper-connections of one row, as steps of fused_rows.hip.
#pragma once

#include "common.h"

namespace haloq::gpu {

// Lane 4 * source + target holds one element of a mixing matrix.
DEVICE float row_sum(float x) {
  x += from_lane_xor<1>(x);
  return x + from_lane_xor<2>(x);
}
DEVICE float column_sum(float x) {
  x += from_lane_xor<4>(x);
  return x + from_lane_xor<8>(x);
}

DEVICE float mixing_weight(float logit, u32 rounds, float epsilon) {
  float largest = max(logit, from_lane_xor<1>(logit));
  largest = max(largest, from_lane_xor<2>(largest));
  float mix = exp(logit - largest);
  mix = mix / row_sum(mix) + epsilon;
  mix *= fast_reciprocal(column_sum(mix) + epsilon);
  for (u32 round = 1; round < rounds; ++round) {
    mix *= fast_reciprocal(row_sum(mix) + epsilon);
    mix *= fast_reciprocal(column_sum(mix) + epsilon);
  }
  return mix;
}

// For one wave. Lanes 0 to 15 have the matrix, and the next eight the read and write weights.
DEVICE void run(const StreamSums& all, u32) {
  if (wave()) return;
  const StreamWeights& op = all.weights;
  const View& sums = all.sums;
  constexpr u32 kAtOnce = 10;
  const u32 row = grid_x(), chunks = u32(sums.width) / kStreamSums;
  const u32 i = lane() < 16 ? 2 * kStreams + lane() : lane() - 16, kind = min(i / u32(kStreams), 2u);
  float z = 0, squares = 0;
  for (u32 first = 0; first < chunks; first += kAtOnce) {
    UNROLL for (u32 j = 0; j < kAtOnce; ++j) {
      const float* own = sums.row(row) + min(first + j, chunks - 1) * kStreamSums;
      const Two both{own[i], own[kStreamWeights]};
      z += first + j < chunks ? both.first : 0;
      squares += first + j < chunks ? both.second : 0;
    }
  }
  z /= sqrt(squares / u32(op.streams.width) + op.norm_epsilon);
  const bool present = lane() < kStreamWeights && i < u32(op.out.width);
  const float logit = present ? op.scale.row(0)[kind] * z + op.base.row(0)[i] : 0;
  const float mix = mixing_weight(logit, op.rounds, op.epsilon);
  if (present)
    op.out.row(row)[i] = kind == 0 ? sigmoid(logit) + op.epsilon : kind == 1 ? 2 * sigmoid(logit) : mix;
}

// A thread comes back only to its own columns.
DEVICE void run(const ReadStreams& op, u32) {
  const u32 width = op.out.width;
  const float* streams = op.streams.row(grid_x());
  float *out = op.out.row(grid_x()), read[kStreams], squares = 0;
  UNROLL for (u32 j = 0; j < kStreams; ++j) read[j] = op.read.row(grid_x())[j];
  const auto mixed = [&](u32 i) {
    float sum = 0;
    UNROLL for (u32 j = 0; j < kStreams; ++j) sum += read[j] * (streams + j * width)[i];
    return sum;
  };
  prefetch_row(op.weight.row(0), width);
  for_row<2 * kRowLoads>(width, mixed, [&](u32 i, float sum) { out[i] = sum, squares += sum * sum; });
  const float factor = 1 / sqrt(workgroup_sum(squares) / width + op.epsilon);
  for_row<2 * kRowLoads>(
      width, [&](u32 i) { return out[i] * factor * op.weight.row(0)[i]; },
      [&](u32 i, float value) { out[i] = value; });
}

DEVICE void run(const WriteStreams& op, u32 chunk) {
  struct Column {
    float old[kStreams], y;
  };
  const u32 width = op.y.width;
  float *streams = op.streams.row(grid_x()), weights[kStreamWeights - kStreams];
  UNROLL for (u32 i = kStreams; i < kStreamWeights; ++i) weights[i - kStreams] = op.weights.row(grid_x())[i];
  const auto read = [&](u32 place) {
    Column column{{}, op.y.row(grid_x())[place]};
    UNROLL for (u32 i = 0; i < kStreams; ++i) column.old[i] = (streams + i * width)[place];
    return column;
  };
  for_columns(chunk, width, read, [&](u32 place, const Column& column) {
    UNROLL for (u32 j = 0; j < kStreams; ++j) {
      float sum = weights[j] * column.y;
      UNROLL for (u32 i = 0; i < kStreams; ++i) sum += weights[kStreams * (1 + i) + j] * column.old[i];
      (streams + j * width)[place] = sum;
    }
  });
}

}  // namespace haloq::gpu
