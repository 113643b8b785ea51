// Hyper-connections and Engram's gate.
#include "common.h"

namespace haloq::gpu {
namespace {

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

constexpr u32 kWaveOutputs = kStreamWeights / 8;

// Rows and outputs that do not exist repeat the last.
template <Type type, u32 alignment>
DEVICE void sum_products(const StreamSums& all) {
  const StreamWeights& op = all.weights;
  const auto row_of = [&](u32 r) { return min(grid_x() * kWeighedRows + r, u32(op.out.rows) - 1); };
  const u32 end = min<u32>((grid_y() + 1) * kChunk, op.streams.width);
  float sums[kWeighedRows][kWaveOutputs] = {}, squares = 0;
  // The loop below waits for each of its rounds of loads.
  if (const u32 column = grid_y() * kChunk + 32 * lane(); column < end) {
    prefetch(op.streams.row(row_of(wave())) + column);
    UNROLL for (u32 i = 0; i < kWaveOutputs; ++i) {
      prefetch(op.projection.row<u8>(min(kWaveOutputs * wave() + i, u32(op.out.width) - 1)) +
               row_bytes(type, column));
    }
  }
  for (u32 column = grid_y() * kChunk + 4 * lane(); column < end; column += 128) {
    u32x4 words[kWaveOutputs];
    UNROLL for (u32 i = 0; i < kWaveOutputs; ++i) {
      const u8* row = op.projection.row<u8>(min(kWaveOutputs * wave() + i, u32(op.out.width) - 1));
      if constexpr (type == Type::F32) {
        words[i] = load_at<u32x4, alignment>(row + 4 * column);
      } else {
        const u32x2 halves = load_at<u32x2, alignment>(row + 2 * column);
        words[i] = u32x4{halves[0], halves[1]};
      }
    }
    const auto weight = [&](u32 i, u32 k) {
      return type == Type::F32 ? float_of(words[i][k]) : from_half(words[i][k / 2] >> k % 2 * 16);
    };
    u32x4 x[kWeighedRows];
    UNROLL for (u32 r = 0; r < kWeighedRows; ++r) x[r] =
        load_at<u32x4, alignment>(op.streams.row(row_of(r)) + column);
    const u32x4 own = load_at<u32x4, alignment>(op.streams.row(row_of(wave())) + column);
    UNROLL for (u32 k = 0; k < 4; ++k) squares = fma(float_of(own[k]), float_of(own[k]), squares);
    UNROLL for (u32 r = 0; r < kWeighedRows; ++r) {
      UNROLL for (u32 i = 0; i < kWaveOutputs; ++i) {
        UNROLL for (u32 k = 0; k < 4; ++k) sums[r][i] = fma(weight(i, k), float_of(x[r][k]), sums[r][i]);
      }
    }
  }
  // Lane 3 * r + i keeps the sum of row r and output i, and the next lane the squares.
  float kept = wave_sum(squares);
  UNROLL for (u32 r = 0; r < kWeighedRows; ++r) {
    UNROLL for (u32 i = 0; i < kWaveOutputs; ++i) {
      const float sum = wave_sum(sums[r][i]);
      kept = lane() == kWaveOutputs * r + i ? sum : kept;
    }
  }
  const bool of_squares = lane() == kWaveOutputs * kWeighedRows;
  const u32 r = of_squares ? wave() : lane() / kWaveOutputs;
  if (lane() > kWaveOutputs * kWeighedRows || grid_x() * kWeighedRows + r >= u32(op.out.rows)) return;
  const u32 place = of_squares ? kStreamWeights : kWaveOutputs * wave() + lane() % kWaveOutputs;
  all.sums.row(row_of(r))[grid_y() * kStreamSums + place] = kept;
}

}  // namespace

// Grid: groups of kWeighedRows, chunks. Each wave has three of the outputs, and the squares of one row.
KERNEL(stream_weights_sum) {
  const View &projection = op.weights.projection, &streams = op.weights.streams;
  const u64 places = reinterpret_cast<u64>(projection.data) | reinterpret_cast<u64>(streams.data);
  if (projection.type == Type::F32) return sum_products<Type::F32, 4>(op);
  (places | projection.stride | streams.stride) % 16 ? sum_products<Type::F16, 4>(op)
                                                     : sum_products<Type::F16, 16>(op);
}

// Grid: rows. Lanes 0 to 15 have the matrix, and the next eight the read and write weights.
static DEVICE void weigh_streams(const StreamWeights& op, const View& sums) {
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

KERNEL(stream_weights) { weigh_streams(op.weights, op.sums); }

// Grid: rows. A thread comes back only to its own columns.
KERNEL(read_streams) {
  const u32 width = op.out.width;
  const float* streams = op.streams.row(grid_x());
  float *out = op.out.row(grid_x()), read[kStreams], squares = 0;
  UNROLL for (u32 j = 0; j < kStreams; ++j) read[j] = op.read.row(grid_x())[j];
  const auto mixed = [&](u32 i) {
    float sum = 0;
    UNROLL for (u32 j = 0; j < kStreams; ++j) sum += read[j] * (streams + j * width)[i];
    return sum;
  };
  for_row<kRowLoads>(width, mixed, [&](u32 i, float sum) { out[i] = sum, squares += sum * sum; });
  const float factor = 1 / sqrt(workgroup_sum(squares) / width + op.epsilon);
  for_row<2 * kRowLoads>(
      width, [&](u32 i) { return out[i] * factor * op.weight.row(0)[i]; },
      [&](u32 i, float value) { out[i] = value; });
}

KERNEL(write_streams) {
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
  for_columns(width, read, [&](u32 place, const Column& column) {
    UNROLL for (u32 j = 0; j < kStreams; ++j) {
      float sum = weights[j] * column.y;
      UNROLL for (u32 i = 0; i < kStreams; ++i) sum += weights[kStreams * (1 + i) + j] * column.old[i];
      (streams + j * width)[place] = sum;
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
