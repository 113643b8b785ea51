// The inputs of experts, and the exact product.
#include "product_tile.h"
#include "staging.h"

namespace haloq::gpu {
namespace {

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

struct HiddenRow {
  PlainRow gate, up;
  float weight, limit;

  DEVICE bool is_aligned() const { return gate.is_aligned() && up.is_aligned(); }
  DEVICE float at(u32 i) const { return weight * gated(gate.at(i), up.at(i), limit); }
  DEVICE u32x4 fetch(u32 first) const {
    const u32x2 gates = gate.fetch(first), ups = up.fetch(first);
    return u32x4{gates[0], ups[0], gates[1], ups[1]};
  }
  DEVICE Two values(u32x4 fetched) const {
    const auto value = [&](u32 i) {
      return weight * gated(float_of(fetched[i]), float_of(fetched[i + 1]), limit);
    };
    return {value(0), value(2)};
  }
};

}  // namespace

// Grid: places, and one more that lists the groups.
KERNEL(experts_stage) {
  const Stage& rows = op.stage;
  if (grid_x() == u32(rows.pairs.rows)) return list_groups(op, rows.pairs.rows);
  const float* x = rows.x.row(*rows.pairs.row<u32>(grid_x()) / u32(rows.weights.width));
  stage<kStagedTurns>(rows, 0, PlainRow{x});
}

KERNEL(experts_stage_hidden) {
  const u32 pair = *op.pairs.row<u32>(grid_x()), used = op.weights.width;
  const float weight = op.weights.row(pair / used)[pair % used];
  stage<2>(op, 0, HiddenRow{{op.x.row(grid_x())}, {op.up.row(grid_x())}, weight, op.limit});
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
