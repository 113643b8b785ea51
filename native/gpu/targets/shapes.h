// The machines that kernels are built for, and the sizes of tiles and workgroups on each.
#pragma once

#include "../../formats/types.h"

namespace haloq::gpu {

// Sm80 serves every NVIDIA GPU from compute capability 8.0 on. Sm90 adds Hopper's warpgroup products.
enum class Target : i32 { Gfx1151, Sm80, Sm90 };

struct Workgroup {
  i32 threads;
  i32 shared_bytes = 0;  // of `large_shared`, where the launch has to ask for it
  i32 least_resident = 0;
};

constexpr i64 tiles(i64 count, i64 size) { return (count + size - 1) / size; }

// ---- Products

// Hot types have an unpacker of their own. One more serves any quantised type through its descriptor.
constexpr Type kAnyType = Type::U8;
// clang-format off
#define HALOQ_UNPACKERS(X)                                                                          \
  X(F32, Type::F32) X(F16, Type::F16) X(BF16, Type::BF16) X(Q8_0, Type::Q8_0) X(Q2_K, Type::Q2_K) \
  X(Q4_K, Type::Q4_K) X(Q6_K, Type::Q6_K) X(IQ2_XXS, Type::IQ2_XXS) X(any, kAnyType)
// clang-format on

constexpr bool has_unpacker(Type type) {
#define HALOQ_IS(name, unpacker) || type == unpacker
  return false HALOQ_UNPACKERS(HALOQ_IS);
#undef HALOQ_IS
}

// Of the place at which a step starts to read a row of weights.
constexpr i32 step_alignment(Type unpacker) {
  if (unpacker == kAnyType) return 1;
  const i32 bytes = row_bytes(unpacker, block_values(unpacker) < 128 ? 128 : block_values(unpacker)) | 16;
  return bytes & -bytes;
}

// How many tokens a workgroup takes. All add the same products in the same order, so the host may choose.
enum class Tokens : i32 { Narrow, Medium, Wide };

struct ProductShape {
  i32 threads;
  i32 tokens;
  i32 weight_rows;
  i32 depth;  // values of a row in one step

  // NVIDIA only. A stage holds one step's tokens, and then its rows of packed weights.
  i32 stages = 0;
  i32 stage_bytes = 0;
  i32 weight_pitch = 0;
  i32 table_copies = 0;  // with eight, no two lanes of a load meet in a bank
  i32 shared_bytes = 0;
  i32 copiers =
      0;  // threads that only copy. Where a compute unit has few waves, they spare the others the stalls
  i32 wave_rows = 0;  // 8 halves the time of a wave, which is what a lone token waits for
  bool wide_mma = false;
  i32 least_resident = 0;
};

constexpr ProductShape kExact{64, 16, 64, 128};
constexpr i32 kStagedDepth = 256;  // staged rows are padded to a multiple

constexpr i32 step_bytes(Type unpacker, i32 depth) {
  const auto of = [depth](Type type) {
    return i32(row_bytes(type, block_values(type) < depth ? depth : block_values(type)));
  };
  if (unpacker != kAnyType) return of(unpacker);
  i32 most = of(Type::Q8_0);
#define HALOQ_WIDEN(name) \
  if (!has_unpacker(Type::name) && of(Type::name) > most) most = of(Type::name);
  HALOQ_QUANTISED_TYPES(HALOQ_WIDEN)
#undef HALOQ_WIDEN
  return most;
}

constexpr ProductShape nvidia_product_shape(Target target, Type unpacker, Tokens size) {
  const bool wide = size == Tokens::Wide, hopper = target == Target::Sm90;
  const bool few_bits = step_bytes(unpacker, kStagedDepth) < 100;
  ProductShape shape{0, wide ? 128 : size == Tokens::Medium ? 32 : 8, 0, wide ? 128 : kStagedDepth};
  if (few_bits && size == Tokens::Narrow) shape.depth *= 2;
  // An odd number of 16-byte pieces spreads the rows over the banks.
  const i32 bytes = step_bytes(unpacker, shape.depth) + 16 - step_alignment(unpacker);
  shape.weight_pitch = 16 * (tiles(bytes, 16) | 1);
  shape.table_copies = unpacker != Type::IQ2_XXS ? 0 : wide && !hopper ? 1 : 8;
  const i32 rest = 256 * 16 * shape.table_copies + 16, most_bytes = (hopper ? 227 : 99) * 1024 - rest;
  shape.weight_rows = wide                                                         ? (hopper ? 256 : 128)
                      : few_bits && (size == Tokens::Medium || shape.table_copies) ? 128
                                                                                   : 64;
  for (;; shape.weight_rows /= 2) {
    const i32 held = 2 * shape.tokens * shape.depth + shape.weight_rows * shape.weight_pitch;
    shape.stage_bytes = 1024 * tiles(held, 1024);
    if (2 * shape.stage_bytes <= most_bytes) break;
  }
  // Routers are F32, and too small to be shared out in 64 rows.
  shape.wide_mma = hopper && (wide || (size == Tokens::Medium && unpacker != Type::F32));
  shape.wave_rows = size == Tokens::Narrow && !few_bits ? 8 : 16;
  shape.copiers = wide || few_bits ? 0 : 128;
  shape.threads = 32 * shape.weight_rows / shape.wave_rows + shape.copiers;
  shape.stages = most_bytes / shape.stage_bytes < 3 || shape.depth > kStagedDepth ? 2 : 3;
  shape.shared_bytes = shape.stages * shape.stage_bytes + rest;
  shape.least_resident = wide ? 0 : (hopper ? 228 : 100) * 1024 / (shape.shared_bytes + 1024);
  if (shape.least_resident * shape.threads > 1024) shape.least_resident = 1024 / shape.threads;
  return shape;
}

// gfx1151 has no medium size.
constexpr ProductShape product_shape(Target target, Type unpacker, Tokens size) {
  if (target != Target::Gfx1151) return nvidia_product_shape(target, unpacker, size);
  return size == Tokens::Wide ? ProductShape{256, 128, 128, 64} : ProductShape{64, 16, 32, kStagedDepth};
}

constexpr i32 narrow_tokens(Target target) { return product_shape(target, Type::F16, Tokens::Narrow).tokens; }

// The quickest size for so many groups of about so many tokens, each with a matrix of so many rows.
constexpr Tokens choose_tokens(Target target, i64 compute_units, Type unpacker, i64 groups, i64 tokens,
                               i64 weight_rows) {
  const auto workgroups = [&](Tokens size) {
    const ProductShape shape = product_shape(target, unpacker, size);
    return groups * tiles(tokens, shape.tokens) * tiles(weight_rows, shape.weight_rows);
  };
  if (tokens <= narrow_tokens(target)) return Tokens::Narrow;
  if (target == Target::Gfx1151) return workgroups(Tokens::Wide) < 16 ? Tokens::Narrow : Tokens::Wide;
  // Wide workgroups run one to a processor, and a row of weights takes half as long again in them.
  const auto rows = [&](Tokens size) { return product_shape(target, unpacker, size).weight_rows; };
  const i64 wide_time = tiles(workgroups(Tokens::Wide), compute_units) * rows(Tokens::Wide) * 3;
  const i64 medium_time = tiles(workgroups(Tokens::Medium), compute_units) * rows(Tokens::Medium) * 2;
  return wide_time < medium_time ? Tokens::Wide : Tokens::Medium;
}

// With few tokens a product is as quick as its busiest compute unit reads, so NVIDIA's workgroups may take
// fewer rows of weights than they could. `workgroups` gives their number if each takes so many.
template <class Workgroups>
constexpr i32 choose_weight_rows(Target target, i64 compute_units, ProductShape shape,
                                 Workgroups workgroups) {
  if (target == Target::Gfx1151 || shape.tokens > 32) return shape.weight_rows;
  const auto time = [&](i32 rows) {
    return tiles(workgroups(rows), compute_units) * (rows + 8 + shape.tokens);
  };
  i32 best = shape.weight_rows;
  const i32 step = shape.wide_mma ? 64 : shape.wave_rows;
  for (i32 rows = best - step; rows > 0; rows -= step) best = time(rows) < time(best) ? rows : best;
  return best;
}

// Limits of one launch of a product. On gfx1151 it then takes some tens of milliseconds at most, and its
// staged rows stay in the 32 MiB cache.
constexpr i64 most_staged_rows(Target target) { return target == Target::Gfx1151 ? 2048 : 32768; }
constexpr i64 most_multiplies(Target target, bool fast) {
  return i64{1} << ((fast ? 38 : 34) + (target == Target::Gfx1151 ? 0 : 3));
}

// ---- Fused rows

// In a fused launch, one workgroup takes a row's chunks in turn. So many take about as long as a launch.
constexpr i64 most_fused_chunks(Target target) { return target == Target::Gfx1151 ? 8 : 3; }

// ---- Attention

// A wave's registers hold the sums of this many columns of values.
constexpr i32 most_value_columns(Target target) { return target == Target::Gfx1151 ? 128 : 256; }

constexpr i32 slice_columns(Target target, i32 head_width) {
  return head_width < most_value_columns(target) ? head_width : most_value_columns(target);
}

constexpr i32 kFastEntryWidth = 512;
// Of sparse attention: the most heads in a workgroup, and the waves that share the columns of 16.
constexpr i32 sparse_heads(Target target) { return target == Target::Gfx1151 ? 64 : 32; }
constexpr i32 kSparseSlices = 4;
constexpr i32 sparse_entries(Target target) { return target == Target::Gfx1151 ? 16 : 32; }  // in a tile

// A tile's values and scores, as lanes hold them. On gfx1151 two lanes have each value.
constexpr i64 scored_tile_bytes(Target target, i64 heads) {
  return sparse_entries(target) *
         ((target == Target::Gfx1151 ? 4 : 2) * kFastEntryWidth + 64 * tiles(heads, 16));
}

template <i32 least_resident = 0>
constexpr Workgroup sparse_workgroup(Target target) {
  return {2 * sparse_heads(target) * kSparseSlices, target == Target::Gfx1151 ? 0 : 49 * 1024,
          least_resident};
}

}  // namespace haloq::gpu
