// Normed heads, gates, and the streams that are mixed by gates.
#include "cpu/kernels/kernels.h"

namespace haloq::cpu::HALOQ_ISA {

void norm_heads(const NormHeads& op, const Context& context) {
  const i64 width = op.head_width, pairs = op.angles.width / 2;
  context.for_rows(op.x.rows, op.heads * width, [&](i64 row) {
    for (i64 head = 0; head < op.heads; ++head) {
      float* out = op.out.row(row) + head * (op.out.width / op.heads);
      const float* weight = op.weight.row(0) + head * width % op.weight.width;
      normalise_row(out, op.x.row(row) + head * (op.x.width / op.heads), weight, width, op.epsilon);
      for (i64 i = 0; i < pairs; ++i) {
        const float a = out[i], b = out[pairs + i], *angle = op.angles.row(row) + 2 * i;
        out[i] = a * angle[0] - b * angle[1];
        out[pairs + i] = a * angle[1] + b * angle[0];
      }
    }
  });
}

void sigmoid_gate(const SigmoidGate& op, const Context& context) {
  context.for_rows(op.x.rows, 4 * op.x.width, [&](i64 row) {
    float* x = op.x.row(row);
    const float* gates = op.gates.row(row);
    const Floats of_row = sigmoid(splat(gates[0]));
    for_vectors(op.x.width, [&](i64 i, int count) {
      const Floats share = op.gates.width == 1 ? of_row : sigmoid(load_some(gates + i, count));
      store_some(x + i, load_some(x + i, count) * share, count);
    });
  });
}

void blend_streams(const BlendStreams& op, const Context& context) {
  const i64 width = op.out.width;
  const float streams = op.streams.width / width;
  context.for_rows(op.out.rows, 4 * op.streams.width, [&](i64 row) {
    for_vectors(width, [&](i64 i, int count) {
      Floats sum{};
      for (i64 at = i; at < op.streams.width; at += width) {
        sum = fma(sigmoid(load_some(op.gates.row(row) + at, count)),
                  load_some(op.streams.row(row) + at, count), sum);
      }
      store_some(op.out.row(row) + i, sum / streams, count);
    });
  });
}

void inject_streams(const InjectStreams& op, const Context& context) {
  context.for_rows(op.y.rows, op.streams.width, [&](i64 row) {
    for (i64 j = 0; j < op.gates.width; ++j) {
      float* stream = op.streams.row(row) + j * op.y.width;
      const Floats share = op.factor * sigmoid(splat(op.gates.row(row)[j]));
      for_vectors(op.y.width, [&](i64 i, int count) {
        store_some(stream + i, fma(share, load_some(op.y.row(row) + i, count), load_some(stream + i, count)),
                   count);
      });
    }
  });
}

void match_streams(const MatchStreams& op, const Context& context) {
  const i64 width = op.keys.width / op.out.width;
  context.for_rows(op.out.rows, op.keys.width, [&](i64 row) {
    for (i64 j = 0; j < op.out.width; ++j) {
      const float match =
          dot(op.queries.row(row) + j * width, op.keys.row(row) + j * width, width) / __builtin_sqrtf(width);
      const float root = __builtin_sqrtf(greater(__builtin_fabsf(match), 1e-6f));
      op.out.row(row)[j] = match < 0 ? -root : root;
    }
  });
}

}  // namespace haloq::cpu::HALOQ_ISA
