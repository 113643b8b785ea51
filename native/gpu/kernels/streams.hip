// Hyper-connections and Engram's gate.
#include "common.h"

namespace haloq::gpu {
namespace {

// Lane 4 * source + target holds one element of a mixing matrix.
DEVICE float across_row(float x) {
  x += from_lane_xor<1>(x);
  return x + from_lane_xor<2>(x);
}
DEVICE float across_column(float x) {
  x += from_lane_xor<4>(x);
  return x + from_lane_xor<8>(x);
}

DEVICE float mixing_weight(float logit, u32 rounds, float epsilon) {
  float largest = max(logit, from_lane_xor<1>(logit));
  largest = max(largest, from_lane_xor<2>(largest));
  float mix = exp(logit - largest);
  mix = mix / across_row(mix) + epsilon;
  mix /= across_column(mix) + epsilon;
  for (u32 round = 1; round < rounds; ++round) {
    mix /= across_row(mix) + epsilon;
    mix /= across_column(mix) + epsilon;
  }
  return mix;
}

// For each of a workgroup's rows: its products with the projection, then its sum of squares.
using Sums = float[kWeighedRows][kStreamWeights + 1];

// Of this thread's columns. Rows and outputs that do not exist repeat the last.
template <Type type>
DEVICE void add_products(Sums& sums, const StreamWeights& op) {
  for (u32 column = 4 * thread(); column < u32(op.streams.width); column += 4 * 256) {
    u32x4 x[kWeighedRows];
    UNROLL for (u32 r = 0; r < kWeighedRows; ++r) {
      x[r] = load<u32x4>(op.streams.row(min(grid_x() * kWeighedRows + r, u32(op.out.rows) - 1)) + column);
      UNROLL for (u32 k = 0; k < 4; ++k) sums[r][kStreamWeights] =
          fma(float_of(x[r][k]), float_of(x[r][k]), sums[r][kStreamWeights]);
    }
    UNROLL for (u32 i = 0; i < kStreamWeights; ++i) {
      const u8* weights = op.projection.data + (min(i, u32(op.out.width) - 1) * u32(op.projection.stride) +
                                                column * u32(row_bytes(type, 1)));
      UNROLL for (u32 k = 0; k < 4; ++k) {
        const float weight = type == Type::F32 ? float_of(load<u32x4>(weights)[k])
                                               : from_half(load<u32x2>(weights)[k / 2] >> k % 2 * 16);
        UNROLL for (u32 r = 0; r < kWeighedRows; ++r) sums[r][i] = fma(weight, float_of(x[r][k]), sums[r][i]);
      }
    }
  }
}

}  // namespace

// Grid: groups of kWeighedRows. The streams are read once, for the product and the norm together. Then each
// row has a wave, in which lanes 0 to 15 have the matrix, and the next eight the read and write weights.
KERNEL(stream_weights) {
  Sums sums = {};
  op.projection.type == Type::F32 ? add_products<Type::F32>(sums, op) : add_products<Type::F16>(sums, op);
  auto& of_wave = shared<Sums[8]>();
  UNROLL for (u32 r = 0; r < kWeighedRows; ++r) {
    UNROLL for (u32 i = 0; i <= kStreamWeights; ++i) of_wave[wave()][r][i] = wave_sum(sums[r][i]);
  }
  barrier();
  const u32 row = grid_x() * kWeighedRows + wave();
  if (wave() >= kWeighedRows || row >= u32(op.out.rows)) return;

  const u32 i = lane() < 16 ? 2 * kStreams + lane() : lane() - 16, kind = min(i / u32(kStreams), 2u);
  float z = 0, squares = 0;
  UNROLL for (u32 w = 0; w < 8; ++w) {
    z += of_wave[w][wave()][i];
    squares += of_wave[w][wave()][kStreamWeights];
  }
  z /= sqrt(squares / u32(op.streams.width) + op.norm_epsilon);
  const bool present = lane() < kStreamWeights && i < u32(op.out.width);
  const float logit = present ? op.scale.row(0)[kind] * z + op.base.row(0)[i] : 0;
  const float mix = mixing_weight(logit, op.rounds, op.epsilon);
  if (present)
    op.out.row(row)[i] = kind == 0 ? sigmoid(logit) + op.epsilon : kind == 1 ? 2 * sigmoid(logit) : mix;
}

// Grid: rows. A thread comes back only to its own columns.
KERNEL(read_streams) {
  const u32 width = op.out.width;
  const float *streams = op.streams.row(grid_x()), *read = op.read.row(grid_x());
  float *out = op.out.row(grid_x()), squares = 0;
  for (u32 i = thread(); i < width; i += 256) {
    float sum = 0;
    UNROLL for (u32 j = 0; j < kStreams; ++j) sum += read[j] * (streams + j * width)[i];
    out[i] = sum;
    squares += sum * sum;
  }
  const float factor = 1 / sqrt(workgroup_sum(squares) / width + op.epsilon);
  for (u32 i = thread(); i < width; i += 256) out[i] = out[i] * factor * op.weight.row(0)[i];
}

KERNEL(write_streams) {
  float* streams = op.streams.row(grid_x());
  float weights[kStreamWeights - kStreams];
  UNROLL for (u32 i = kStreams; i < kStreamWeights; ++i) weights[i - kStreams] = op.weights.row(grid_x())[i];
  for_columns(op.y.width, [&](u32 column) {
    float old[kStreams];
    UNROLL for (u32 i = 0; i < kStreams; ++i) old[i] = (streams + i * op.y.width)[column];
    const float y = op.y.row(grid_x())[column];
    UNROLL for (u32 j = 0; j < kStreams; ++j) {
      float sum = weights[j] * y;
      UNROLL for (u32 i = 0; i < kStreams; ++i) sum += weights[kStreams * (1 + i) + j] * old[i];
      (streams + j * op.y.width)[column] = sum;
    }
  });
}

// Grid: rows, streams.
KERNEL(engram_gate) {
  const u32 width = op.key_norm.width;
  float* stream = op.streams.row(grid_x()) + grid_y() * width;
  const float *key = op.memory.row(grid_x()) + grid_y() * width,
              *value = op.memory.row(grid_x()) + kStreams * width;
  const float *query_norm = op.query_norm.row(grid_y()), *key_norm = op.key_norm.row(grid_y());
  float stream_squares = 0, key_squares = 0, dot = 0;
  for (u32 i = thread(); i < width; i += 256) {
    stream_squares += stream[i] * stream[i];
    key_squares += key[i] * key[i];
    dot += stream[i] * query_norm[i] * key_norm[i] * key[i];
  }
  dot = workgroup_sum(dot) / sqrt(workgroup_sum(stream_squares) / width + op.epsilon);
  dot = dot / sqrt(workgroup_sum(key_squares) / width + op.epsilon) / sqrt(width);
  const float root = sqrt(max(abs(dot), 1e-6f));
  const float gate = sigmoid(dot < 0 ? -root : dot > 0 ? root : 0);
  for (u32 i = thread(); i < width; i += 256) stream[i] += gate * value[i];
}

}  // namespace haloq::gpu
