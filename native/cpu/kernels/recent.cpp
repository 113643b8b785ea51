// Operations on a sequence's last few rows, and on blocks of its positions.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/pages.h"

namespace haloq::cpu::HALOQ_ISA {

void convolve(const Convolve& op, const Context& context) {
  const i64 width = op.x.width;
  context.for_rows(op.x.rows, (op.taps.rows + 4) * width, [&](i64 row) {
    const i64 position = int_at(op.positions, row);
    float* out = op.out.row(row);
    std::memset(out, 0, width * sizeof(float));
    for (i64 tap = 0; tap < op.taps.rows; ++tap) {
      const i64 back = (op.taps.rows - 1 - tap) * op.dilation;
      if (back > position) continue;
      const float *x = row_before(op.x, op.earlier, row, position, back), *weights = op.taps.row(tap);
      for_vectors(width, [&](i64 i, int count) {
        const Floats sum =
            fma(load_some(weights + i, count), load_some(x + i, count), load_some(out + i, count));
        store_some(out + i, back == 0 ? sum * sigmoid(sum) : sum, count);
      });
    }
  });
}

void pool_recent(const PoolRecent& op, const Context& context) {
  const i64 width = op.out.width;
  context.for_rows(op.x.rows, 4 * op.x.width, [&](i64 row) {
    const i64 position = int_at(op.positions, row);
    if ((position + 1) % op.ratio != 0) return void(std::memset(op.out.row(row), 0, width * sizeof(float)));
    const auto item = [&](i64 place) {
      return row_before(op.x, op.earlier, row, position, op.ratio - 1 - place);
    };
    for_vectors(width, [&](i64 i, int count) {
      const auto gate = [&](i64 place) {
        if (!op.biases) return Floats{};
        return load_some(item(place) + width + i, count) + load_some(op.biases.row(place) + i, count);
      };
      Floats peak = splat(-kInfinity), weights{}, sum{};
      for (i64 place = 0; place < op.ratio; ++place) peak = greater(peak, gate(place));
      for (i64 place = 0; place < op.ratio; ++place) {
        const Floats weight = exp(gate(place) - peak);
        weights += weight;
        sum = fma(weight, load_some(item(place) + i, count), sum);
      }
      store_some(op.out.row(row) + i, sum / weights, count);
    });
  });
}

void expand_blocks(const ExpandBlocks& op, const Context& context) {
  context.for_rows(op.out.rows, op.out.width, [&](i64 row) {
    const i64 seen = int_at(op.positions, row) + 1, complete = seen / op.ratio;
    i32 *out = op.out.row<i32>(row), *const end = out + op.out.width;
    for (i64 i = 0; i < lesser(complete, op.blocks.width); ++i) {
      // Scores that are not numbers may leave a gap in a selection.
      const i64 first = greater(op.blocks.row<i32>(row)[i], 0) * op.ratio;
      for (i64 position = first; position < first + op.ratio; ++position) *out++ = position;
    }
    if (op.out.width > op.blocks.width * op.ratio) {
      for (i64 position = complete * op.ratio; position < seen; ++position) *out++ = position;
    }
    while (out < end) *out++ = -1;
  });
}

}  // namespace haloq::cpu::HALOQ_ISA
