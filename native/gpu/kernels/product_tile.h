// The part of a product that falls to one workgroup.
#pragma once

#include "common.h"

namespace haloq::gpu {

struct ProductTile {
  const u8* weights;
  u8* out;
  u32 stride, out_stride;
  u32 first_token;  // among the staged rows
  u32 tokens, weight_rows;

  // False if none does. Workgroups that run at the same time share the larger of their two operands.
  DEVICE bool locate(const Product& op, ProductShape shape) {
    const Matrix& matrix = op.matrices[grid_z()];
    const u32 first_weight = (op.groups ? grid_x() : grid_y()) * op.tile_rows;
    if (first_weight >= matrix.rows) return false;
    u32 first = grid_x() * shape.tokens;
    if (op.groups) {
      const Group& group = op.groups[grid_y()];
      weights = group.matrices[matrix.role], first = group.first, tokens = group.tokens;
    } else {
      weights = matrix.weights, tokens = min<u32>(op.tokens - first, shape.tokens);
    }
    stride = matrix.stride, out_stride = matrix.out_stride;
    weights = as_global(weights) + u64{first_weight} * stride;
    out = matrix.out + u64{first} * out_stride + 4 * first_weight;
    first_token = matrix.first_token + first;
    weight_rows = min<u32>(matrix.rows - first_weight, op.tile_rows);
    return tokens > 0;
  }
};

}  // namespace haloq::gpu
