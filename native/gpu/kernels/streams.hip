// The sums behind the weights of hyper-connections, and Engram's gate.
#include "common.h"

namespace haloq::gpu {
namespace {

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
