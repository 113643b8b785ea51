// The inputs of products, and the exact product.
#include <fragments.h>

#include "product_tile.h"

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
  for_row<2 * kRowLoads>(width, value, [&](u32, float own) { largest = max(largest, abs(own)); });
  // The largest value lands between 2^14 and 2^15.
  const u32 exponent = min(max(bits_of(workgroup_max(largest)) >> 23, 15u), 254u);
  const float factor = float_of((268 - exponent) << 23);
  if (thread() == 0) op.scales[row] = float_of((exponent - 14) << 23);
  const auto word_at = [&](u32 place) {
    const u32 first = 2 * staged_source(place), safe = min(first, width - 2);
    const u32 word = to_halves(value(safe) * factor, value(safe + 1) * factor);
    return first < width ? word : 0;
  };
  for_row<kRowLoads>(u32(op.out.width) / 2, word_at,
                     [&](u32 i, u32 word) { op.out.row<u32>(row)[i] = word; });
}

// Cuts the places of each expert that is present into groups, and empties the rest of the list.
DEVICE void list_groups(const GroupList& list, u32 places) {
  const u32 experts = list.matrices.rows, end = list.first + places;
  u32 listed = 0;
  for (u32 first_expert = 0; first_expert < experts; first_expert += 256) {
    const u32 expert = min(first_expert + thread(), experts - 1);
    Group group;
    UNROLL for (u32 i = 0; i < 3; ++i) group.matrices[i] = list.matrices.row<const u8*>(expert)[i];
    const u32 start = max(list.starts[expert], list.first), stop = min(list.starts[expert + 1], end);
    const bool present = first_expert + thread() < experts && group.matrices[0] && start < stop;
    const u32 count = present ? (stop - start + list.tokens - 1) / list.tokens : 0;
    const Counted counted = count_in_order(count);
    for (u32 i = 0; i < count; ++i) {
      group.first = start - list.first + i * list.tokens;
      group.tokens = min(stop - start - i * list.tokens, list.tokens);
      list.groups[listed + counted.before + i] = group;
    }
    listed += counted.total;
  }
  for (u32 i = listed + thread(); i < list.most_groups; i += 256) list.groups[i] = Group{};
}

}  // namespace

KERNEL(matmul_stage) {
  const float* x = op.x.row(grid_x()) + grid_y() * op.x.width;
  stage(op, [&](u32 i) { return x[i]; });
}

// Grid: places, and one more that lists the groups.
KERNEL(experts_stage) {
  const Stage& rows = op.stage;
  if (grid_x() == u32(rows.pairs.rows)) return list_groups(op, rows.pairs.rows);
  const float* x = rows.x.row(*rows.pairs.row<u32>(grid_x()) / u32(rows.weights.width));
  stage(rows, [&](u32 i) { return x[i]; });
}

KERNEL(experts_stage_hidden) {
  const u32 pair = *op.pairs.row<u32>(grid_x()), used = op.weights.width;
  const float weight = op.weights.row(pair / used)[pair % used];
  float* hidden = op.x.row(grid_x());
  const float* up = op.up.row(grid_x());
  for_row<2 * kRowLoads>(
      op.x.width, [&](u32 i) { return Two{hidden[i], up[i]}; },
      [&](u32 i, Two both) { hidden[i] = weight * gated(both.first, both.second, op.limit); });
  barrier();
  stage(op, [&](u32 i) { return hidden[i]; });
}

// A thread has one row of weights. It adds each step's products in order, then the steps in order.
KERNEL(matmul_exact) {
  struct Tile {
    f32x8 x[kExact.depth][2];
  };
  Tile& tile = shared<Tile>();
  ProductTile own;
  if (!own.locate(op, kExact)) return;
  const u32 width = op.x.width;
  const u8* weights = own.weights + min(thread(), own.weight_rows - 1) * own.stride;
  const float* x = op.x.row(own.first_token + min(thread() % 16, own.tokens - 1));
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
      for_run(op.type, weights, width, start + run, [&](u32 i, float weight) {
        UNROLL for (int part = 0; part < 2; ++part) step[part] += tile.x[run + i][part] * weight;
      });
    }
    UNROLL for (int part = 0; part < 2; ++part) sums[part] += step[part];
  }
  if (thread() >= own.weight_rows) return;
  UNROLL for (u32 t = 0; t < 16; ++t) {
    if (t < own.tokens) store(own.out + (t * own.out_stride + 4 * thread()), float(sums[t / 8][t % 8]));
  }
}

}  // namespace haloq::gpu
