// Hyper-connections and the Engram gate: the operations on a token's residual streams.
#include "cpu/kernels/kernels.h"

namespace haloq::cpu::HALOQ_ISA {
namespace {

// Divides each line of a mixing matrix by its sum. Rows have the strides (kStreams, 1), and columns the
// reverse.
INLINE void normalise(Floats* mix, int line_stride, int step, float epsilon) {
  for (Floats* line = mix; line < mix + kStreams * line_stride; line += line_stride) {
    Floats sum{};
    for (int i = 0; i < kStreams; ++i) sum += line[i * step];
    for (int i = 0; i < kStreams; ++i) line[i * step] /= sum + epsilon;
  }
}

void sinkhorn(Floats* mix, i64 rounds, float epsilon) {
  for (Floats* row = mix; row < mix + kStreams * kStreams; row += kStreams) {
    Floats peak = row[0];
    for (int i = 1; i < kStreams; ++i) peak = greater(peak, row[i]);
    for (int i = 0; i < kStreams; ++i) row[i] = exp(row[i] - peak);
  }
  normalise(mix, kStreams, 1, 0);
  for (int i = 0; i < kStreams * kStreams; ++i) mix[i] += epsilon;
  for (i64 round = 0; round < rounds; ++round) {
    if (round > 0) normalise(mix, kStreams, 1, epsilon);
    normalise(mix, 1, kStreams, epsilon);
  }
}

}  // namespace

// Each lane takes one token.
void stream_weights(const StreamWeights& op, const Context& context) {
  // The norm is one factor for each row, so it can follow the product, and no normed copy is made.
  matmul({op.out, op.streams, op.projection}, context);
  context.for_rows(ceil_div(op.out.rows, kLanes), kLanes * op.streams.width, [&](i64 task) {
    const i64 first = task * kLanes, count = lesser<i64>(kLanes, op.out.rows - first);
    Floats z[kStreamWeights] = {}, norm{};
    for (i64 lane = 0; lane < count; ++lane)
      norm[lane] = inverse_rms(op.streams.row(first + lane), op.streams.width, op.norm_epsilon);
    for (i64 i = 0; i < op.out.width; ++i) {
      for (i64 lane = 0; lane < count; ++lane) z[i][lane] = op.out.row(first + lane)[i];
      z[i] = z[i] * norm * op.scale.row(0)[lesser<i64>(i / kStreams, 2)] + op.base.row(0)[i];
    }
    for (int i = 0; i < kStreams; ++i) {
      z[i] = sigmoid(z[i]) + op.epsilon;
      z[kStreams + i] = 2.0f * sigmoid(z[kStreams + i]);
    }
    if (op.out.width == kStreamWeights) sinkhorn(z + 2 * kStreams, op.rounds, op.epsilon);
    for (i64 i = 0; i < op.out.width; ++i) {
      for (i64 lane = 0; lane < count; ++lane) op.out.row(first + lane)[i] = z[i][lane];
    }
  });
}

void read_streams(const ReadStreams& op, const Context& context) {
  const i64 width = op.out.width;
  context.for_rows(op.out.rows, op.streams.width, [&](i64 row) {
    const float *streams = op.streams.row(row), *read = op.read.row(row);
    for_vectors(width, [&](i64 i, int count) {
      Floats sum{};
      UNROLL for (int j = 0; j < kStreams; ++j) sum =
          fma(splat(read[j]), load_some(streams + j * width + i, count), sum);
      store_some(op.out.row(row) + i, sum, count);
    });
    normalise_row(op.out.row(row), op.out.row(row), op.weight.row(0), width, op.epsilon);
  });
}

void write_streams(const WriteStreams& op, const Context& context) {
  const i64 width = op.y.width;
  context.for_rows(op.y.rows, op.streams.width, [&](i64 row) {
    float* streams = op.streams.row(row);
    const float *write = op.weights.row(row) + kStreams, *mix = write + kStreams;
    for_vectors(width, [&](i64 i, int count) {
      const Floats y = load_some(op.y.row(row) + i, count);
      Floats before[kStreams];
      UNROLL for (int j = 0; j < kStreams; ++j) before[j] = load_some(streams + j * width + i, count);
      UNROLL for (int j = 0; j < kStreams; ++j) {
        Floats sum = y * write[j];
        UNROLL for (int k = 0; k < kStreams; ++k) sum = fma(splat(mix[k * kStreams + j]), before[k], sum);
        store_some(streams + j * width + i, sum, count);
      }
    });
  });
}

void engram_gate(const EngramGate& op, const Context& context) {
  const i64 width = op.key_norm.width;
  context.for_rows(op.streams.rows, op.streams.width, [&](i64 row) {
    const float* value = op.memory.row(row) + kStreams * width;
    for (int j = 0; j < kStreams; ++j) {
      float* stream = op.streams.row(row) + j * width;
      const float* key = op.memory.row(row) + j * width;
      const float stream_factor = inverse_rms(stream, width, op.epsilon),
                  key_factor = inverse_rms(key, width, op.epsilon);
      Sum dot;
      for_vectors(width, [&](i64 i, int count) {
        dot.part_for(i) =
            fma(load_some(stream + i, count) * stream_factor * load_some(op.query_norm.row(j) + i, count),
                load_some(key + i, count) * key_factor * load_some(op.key_norm.row(j) + i, count),
                dot.part_for(i));
      });
      const float match = dot.total() / __builtin_sqrtf(width);
      const float root = __builtin_sqrtf(greater(__builtin_fabsf(match), 1e-6f));
      const Floats gate = sigmoid(splat(match < 0 ? -root : root));
      for_vectors(width, [&](i64 i, int count) {
        store_some(stream + i, fma(gate, load_some(value + i, count), load_some(stream + i, count)), count);
      });
    }
  });
}

}  // namespace haloq::cpu::HALOQ_ISA
