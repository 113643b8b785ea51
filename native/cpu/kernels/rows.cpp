// Light operations that go through each row once or twice.
#include "cpu/kernels/kernels.h"

namespace haloq::cpu::HALOQ_ISA {

static INLINE void add_row(float* x, const float* y, float factor, i64 width) {
  for_vectors(width, [&](i64 i, int count) {
    store_some(x + i, fma(load_some(y + i, count), splat(factor), load_some(x + i, count)), count);
  });
}

void scale(const Scale& op, const Context& context) {
  context.for_rows(op.x.rows, op.x.width, [&](i64 row) {
    float* x = op.x.row(row);
    for_vectors(op.x.width,
                [&](i64 i, int count) { store_some(x + i, load_some(x + i, count) * op.factor, count); });
  });
}

void add(const Add& op, const Context& context) {
  context.for_rows(op.x.rows, op.x.width, [&](i64 row) {
    add_row(op.x.row(row), op.y.row(op.y.rows == 1 ? 0 : row), op.factor, op.x.width);
  });
}

void add_experts(const AddExperts& op, const Context& context) {
  context.for_rows(op.sum.rows, op.sum.width, [&](i64 token) {
    for (i64 choice = 0; choice < op.places.width; ++choice) {
      const i64 part = op.places.row<i32>(token)[choice] - op.first;
      if (part >= 0 && part < op.parts.rows) add_row(op.sum.row(token), op.parts.row(part), 1, op.sum.width);
    }
  });
}

void rms_norm(const RmsNorm& op, const Context& context) {
  const float* weight = op.weight ? op.weight.row(0) : nullptr;
  context.for_rows(op.x.rows, op.x.width, [&](i64 row) {
    normalise_row(op.out.row(row), op.x.row(row), weight, op.x.width, op.epsilon);
  });
}

void layer_norm(const LayerNorm& op, const Context& context) {
  const i64 width = op.x.width;
  context.for_rows(op.x.rows, 2 * width, [&](i64 row) {
    const float *x = op.x.row(row), *weight = op.weight.row(0), *bias = op.bias.row(0);
    float* out = op.out.row(row);
    Sum sum;
    for_vectors(width, [&](i64 i, int count) { sum.part_for(i) += load_some(x + i, count); });
    const float mean = sum.total() / width;
    for_vectors(width, [&](i64 i, int count) { store_some(out + i, load_some(x + i, count) - mean, count); });
    const float factor = inverse_rms(out, width, op.epsilon);
    for_vectors(width, [&](i64 i, int count) {
      const Floats normed = load_some(out + i, count) * factor;
      store_some(out + i, fma(normed, load_some(weight + i, count), load_some(bias + i, count)), count);
    });
  });
}

void rotate(const Rotate& op, const Context& context) {
  typedef u64 Pairs __attribute__((vector_size(4 * kLanes)));
  const auto swapped = [](Floats value) { return Floats(Pairs(value) << 32 | Pairs(value) >> 32); };
  const Ints is_first = (lane_numbers() & 1) == 0;
  const Floats sign = (op.inverse ? ~is_first : is_first) ? splat(-1.0f) : splat(1.0f);
  context.for_rows(op.x.rows, op.x.width / op.head_width * op.angles.width, [&](i64 row) {
    for_vectors(op.angles.width, [&](i64 i, int count) {
      const Floats angles = load_some(op.angles.row(row) + i, count);
      const Floats cos = is_first ? angles : swapped(angles),
                   sin = (is_first ? swapped(angles) : angles) * sign;
      for (i64 head = 0; head < op.x.width; head += op.head_width) {
        float* x = op.x.row(row) + head + op.first + i;
        const Floats value = load_some(x, count);
        store_some(x, fma(value, cos, swapped(value) * sin), count);
      }
    });
  });
}

void swiglu(const Swiglu& op, const Context& context) {
  context.for_rows(op.out.rows, 4 * op.out.width, [&](i64 row) {
    const float *gate = op.gate.row(row), *up = op.up.row(row);
    float* out = op.out.row(row);
    for_vectors(op.out.width, [&](i64 i, int count) {
      store_some(out + i, swiglu(load_some(gate + i, count), load_some(up + i, count), op.limit), count);
    });
  });
}

// (1 + erf(x / sqrt(2))) / 2 within 2e-7, by formula 7.1.26 of Abramowitz and Stegun.
static INLINE Floats normal_distribution(Floats x) {
  const Floats t = 1.0f / fma(greater(x, -x), splat(0.3275911f * 0.70710678f), splat(1.0f));
  constexpr float kCoefficients[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Floats series = splat(1.061405429f);
  UNROLL for (float coefficient : kCoefficients) series = fma(series, t, splat(coefficient));
  const Floats tail = 0.5f * series * t * exp(-0.5f * x * x);
  return x < 0.0f ? tail : 1.0f - tail;
}

static INLINE Floats approximate_normal_distribution(Floats x) {
  return sigmoid(1.59576912f * x * fma(x * x, splat(0.044715f), splat(1.0f)));
}

void gelu(const Gelu& op, const Context& context) {
  context.for_rows(op.x.rows, 4 * op.x.width, [&](i64 row) {
    float* x = op.x.row(row);
    for_vectors(op.x.width, [&](i64 i, int count) {
      const Floats value = load_some(x + i, count);
      const Floats share =
          op.approximate ? approximate_normal_distribution(value) : normal_distribution(value);
      store_some(x + i, value * share, count);
    });
  });
}

void pool(const Pool& op, const Context& context) {
  const i64 width = op.out.width;
  const bool overlapping = op.values.width != width;
  context.for_rows(op.out.rows, 4 * op.ratio * op.values.width, [&](i64 row) {
    const i64 own = op.groups.row<i32>(row)[0], previous = overlapping ? op.groups.row<i32>(row)[1] : -1;
    if (own < 0) return void(std::memset(op.out.row(row), 0, width * sizeof(float)));
    const auto for_items = [&](const auto& work) {
      for (i64 i = 0; previous >= 0 && i < op.ratio; ++i) work(previous + i, 0);
      for (i64 i = 0; i < op.ratio; ++i) work(own + i, overlapping ? width : 0);
    };
    for_vectors(width, [&](i64 i, int count) {
      Floats peak = splat(-kInfinity), weights{}, sum{};
      for_items(
          [&](i64 item, i64 half) { peak = greater(peak, load_some(op.gates.row(item) + half + i, count)); });
      for_items([&](i64 item, i64 half) {
        const Floats weight = exp(load_some(op.gates.row(item) + half + i, count) - peak);
        weights += weight;
        sum = fma(weight, load_some(op.values.row(item) + half + i, count), sum);
      });
      store_some(op.out.row(row) + i, sum / weights, count);
    });
  });
}

}  // namespace haloq::cpu::HALOQ_ISA
