// The sums behind the weights of hyper-connections, and Engram's gate.
#include "common.h"

namespace haloq::gpu {
namespace {

constexpr u32 kWaveOutputs = kStreamWeights / 8;

// Of a wave's outputs, of the workgroup's rows, and of the row whose squares the wave adds.
template <u32 rows, Type type>
struct FourColumns {
  u32x4 weights[kWaveOutputs], x[rows], own;

  template <u32 alignment, class Row>
  DEVICE void fetch(const StreamWeights& op, u32 column, Row row_of, u32 own_row) {
    UNROLL for (u32 i = 0; i < kWaveOutputs; ++i) {
      const u8* row = op.projection.row<u8>(min(kWaveOutputs * wave() + i, u32(op.out.width) - 1));
      if constexpr (type == Type::F32) {
        weights[i] = load_at<u32x4, alignment>(row + 4 * column);
      } else {
        const u32x2 halves = load_at<u32x2, alignment>(row + 2 * column);
        weights[i] = u32x4{halves[0], halves[1]};
      }
    }
    UNROLL for (u32 r = 0; r < rows; ++r) x[r] =
        load_at<u32x4, alignment>(op.streams.row(row_of(r)) + column);
    own = load_at<u32x4, alignment>(op.streams.row(row_of(own_row)) + column);
  }

  DEVICE void add_to(float (&sums)[rows][kWaveOutputs], float& squares) const {
    const auto weight = [&](u32 i, u32 k) {
      return type == Type::F32 ? float_of(weights[i][k]) : from_half(weights[i][k / 2] >> k % 2 * 16);
    };
    UNROLL for (u32 k = 0; k < 4; ++k) squares = fma(float_of(own[k]), float_of(own[k]), squares);
    UNROLL for (u32 r = 0; r < rows; ++r) {
      UNROLL for (u32 i = 0; i < kWaveOutputs; ++i) {
        UNROLL for (u32 k = 0; k < 4; ++k) sums[r][i] = fma(weight(i, k), float_of(x[r][k]), sums[r][i]);
      }
    }
  }
};

// Rows and outputs that do not exist repeat the last.
template <u32 rows, Type type, u32 alignment>
DEVICE void sum_products(const StreamSums& all) {
  const StreamWeights& op = all.weights;
  const auto row_of = [&](u32 r) { return min(grid_x() * rows + r, u32(op.out.rows) - 1); };
  const u32 end = min<u32>((grid_y() + 1) * kChunk, op.streams.width);
  float sums[rows][kWaveOutputs] = {}, squares = 0;
  const u32 own_row = wave() % rows;
  // The loop below waits for each of its rounds of loads.
  if (const u32 column = grid_y() * kChunk + 32 * lane(); column < end) {
    prefetch(op.streams.row(row_of(own_row)) + column);
    UNROLL for (u32 i = 0; i < kWaveOutputs; ++i) {
      prefetch(op.projection.row<u8>(min(kWaveOutputs * wave() + i, u32(op.out.width) - 1)) +
               row_bytes(type, column));
    }
  }
  constexpr u32 kAtOnce = rows > 2 ? 1 : 4;
  ROLLED for (u32 first = grid_y() * kChunk + 4 * lane(); first < end; first += 128 * kAtOnce) {
    FourColumns<rows, type> columns[kAtOnce];
    UNROLL for (u32 turn = 0; turn < kAtOnce; ++turn) {
      columns[turn].template fetch<alignment>(op, min(first + 128 * turn, end - 4), row_of, own_row);
    }
    UNROLL for (u32 turn = 0; turn < kAtOnce; ++turn) {
      if (first + 128 * turn < end) columns[turn].add_to(sums, squares);
    }
  }
  // Lane 3 * r + i keeps the sum of row r and output i, and the next lane the squares.
  float kept = wave_sum(squares);
  UNROLL for (u32 r = 0; r < rows; ++r) {
    UNROLL for (u32 i = 0; i < kWaveOutputs; ++i) {
      const float sum = wave_sum(sums[r][i]);
      kept = lane() == kWaveOutputs * r + i ? sum : kept;
    }
  }
  const bool of_squares = lane() == kWaveOutputs * rows;
  const u32 r = of_squares ? own_row : lane() / kWaveOutputs;
  if (of_squares && wave() >= rows) return;
  if (lane() > kWaveOutputs * rows || grid_x() * rows + r >= u32(op.out.rows)) return;
  const u32 place = of_squares ? kStreamWeights : kWaveOutputs * wave() + lane() % kWaveOutputs;
  all.sums.row(row_of(r))[grid_y() * kStreamSums + place] = kept;
}

template <u32 rows>
DEVICE void sum_products(const StreamSums& op) {
  const View &projection = op.weights.projection, &streams = op.weights.streams;
  const u64 places = reinterpret_cast<u64>(projection.data) | reinterpret_cast<u64>(streams.data);
  if (projection.type == Type::F32) return sum_products<rows, Type::F32, 4>(op);
  (places | projection.stride | streams.stride) % 16 ? sum_products<rows, Type::F16, 4>(op)
                                                     : sum_products<rows, Type::F16, 16>(op);
}

}  // namespace

// Grid: groups of `weighed_rows`, chunks. Each wave has three of the outputs, and the squares of one row.
KERNEL(stream_weights_sum) { sum_products<weighed_rows(kFewWeighedRows + 1)>(op); }
KERNEL(stream_weights_sum_few) { sum_products<weighed_rows(1)>(op); }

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
