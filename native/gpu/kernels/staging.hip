// The inputs of products, and the exact product.
#include "values.h"

namespace haloq::gpu {
namespace {

template <class Value>
DEVICE void stage(const Stage& op, Value value) {
  const u32 width = op.x.width, row = grid_y() * u32(op.x.rows) + grid_x();
  if (op.out.type == Type::F32) {
    for (u32 i = thread(); i < width; i += 256) op.out.row(row)[i] = value(i);
    return;
  }
  float largest = 0;
  for (u32 i = thread(); i < width; i += 1024) {
    UNROLL for (u32 j = 0; j < 4; ++j) largest = max(largest, abs(value(min(i + 256 * j, width - 1))));
  }
  // The largest value lands between 2^14 and 2^15.
  const u32 exponent = min(max(bits_of(workgroup_max(largest)) >> 23, 15u), 254u);
  const float factor = float_of((268 - exponent) << 23);
  if (thread() == 0) op.scales[row] = float_of((exponent - 14) << 23);
  for (u32 i = 4 * thread(); i < u32(op.out.width); i += 1024) {
    float v[4];
    UNROLL for (u32 j = 0; j < 4; ++j) v[j] = value(min(i + j, width - 1)) * (i + j < width ? factor : 0);
    store(op.out.row<u16>(row) + i, u32x2{to_halves(v[0], v[1]), to_halves(v[2], v[3])});
  }
}

}  // namespace

KERNEL(matmul_stage) {
  const float* x = op.x.row(op.pairs ? *op.pairs.row<u32>(grid_x()) / u32(op.weights.width) : grid_x());
  x += grid_y() * op.x.width;
  stage(op, [&](u32 i) { return x[i]; });
}

KERNEL(experts_stage_hidden) {
  const u32 pair = *op.pairs.row<u32>(grid_x()), used = op.weights.width;
  const float weight = op.weights.row(pair / used)[pair % used];
  const float *gate = op.x.row(grid_x()), *up = op.up.row(grid_x());
  stage(op, [&](u32 i) { return weight * gated(gate[i], up[i], op.limit); });
}

// A thread has one row of weights. It adds each step's products in order, then the steps in order.
KERNEL(matmul_exact) {
  struct Tile {
    f32x8 x[kExact.depth][2];
  };
  Tile& tile = shared<Tile>();
  const Group group = op.groups[grid_z()];
  if (grid_x() * kExact.tokens >= u32(group.rows)) return;
  const u32 first = group.first + grid_x() * kExact.tokens, width = op.weight.width;
  const u32 tokens = min<u32>(group.rows - grid_x() * kExact.tokens, kExact.tokens);
  const u32 row = grid_y() * kExact.weight_rows + thread();
  const u8* weights = group.weights + min(row, u32(op.weight.rows) - 1) * op.weight.stride;
  const float* x = op.x.row(first + min(thread() % 16, tokens - 1));
  f32x8 sums[2] = {};
  for (u32 start = 0; start < width; start += kExact.depth) {
    const u32 depth = min<u32>(width - start, kExact.depth);
    barrier();
    for (u32 i = thread() / 16; i < depth; i += kExact.threads / 16) {
      reinterpret_cast<float*>(tile.x[i])[thread() % 16] = x[start + i];
    }
    barrier();
    f32x8 step[2] = {};
    ROLLED for (u32 run = 0; run < depth; run += 32) {
      for_run(op.weight.type, weights, width, start + run, [&](u32 i, float weight) {
        UNROLL for (int part = 0; part < 2; ++part) step[part] += tile.x[run + i][part] * weight;
      });
    }
    UNROLL for (int part = 0; part < 2; ++part) sums[part] += step[part];
  }
  if (row >= u32(op.weight.rows)) return;
  u8* out = group.out + grid_x() * kExact.tokens * op.out_stride + 4 * row;
  UNROLL for (u32 t = 0; t < 16; ++t) {
    if (t < tokens) store(out + t * op.out_stride, float(sums[t / 8][t % 8]));
  }
}

}  // namespace haloq::gpu
