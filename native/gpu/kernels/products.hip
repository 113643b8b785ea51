// Fast products. A workgroup unpacks a tile of weights to F16 in shared memory, once for all its tokens.
// Each output is one chain of WMMAs along its row, whatever the tile: so its bits ignore the batch.
#include "runs.h"

namespace haloq::gpu {
namespace {

template <Type type, ProductShape shape>
class TiledProduct {
 public:
  DEVICE TiledProduct(const Product& op, const Group& group)
      : op_(op),
        first_token_(group.first + grid_x() * shape.tokens),
        tokens_(min<u32>(group.rows - grid_x() * shape.tokens, shape.tokens)),
        first_weight_(grid_y() * shape.weight_rows),
        weight_rows_(min<u32>(op.weight.rows - first_weight_, shape.weight_rows)),
        weights_(group.weights + first_weight_ * op.weight.stride),
        out_(group.out + grid_x() * shape.tokens * op.out_stride + 4 * first_weight_) {}

  DEVICE void run() {
    tiles().tables.fill(shape.threads);
    const u32 steps = (u32(op_.weight.width) + shape.depth - 1) / shape.depth;
    fetch(0);
    for (u32 step = 1; step <= steps; ++step) {
      barrier();
      unpack(step - 1);
      barrier();
      if (step < steps) fetch(step);
      multiply();
    }
    write();
  }

 private:
  static constexpr u32 kRuns = shape.depth / 32;  // in a row of a tile
  static constexpr u32 kPieces = 4 * kRuns;       // of eight values
  static constexpr u32 kThreadRuns = shape.weight_rows * kRuns / shape.threads;
  static constexpr u32 kThreadPieces = shape.tokens * kPieces / shape.threads;
  // A wave's share, in fragments of 16. Waves take turns along the tokens, so they share a short tile evenly.
  static constexpr u32 kTokenWaves = shape.tokens > 16 ? 2 : 1;
  static constexpr u32 kWeightWaves = shape.threads / 32 / kTokenWaves;
  static constexpr u32 kTokenFragments = shape.tokens / 16 / kTokenWaves;
  static constexpr u32 kWeightFragments = shape.weight_rows / 16 / kWeightWaves;

  // The odd length of a row spreads a fragment over the banks. So does putting like pieces of runs together.
  struct Tiles {
    u32x4 weights[shape.weight_rows][kPieces + 1];
    u32x4 x[shape.tokens][kPieces + 1];
    typename Run<type>::Tables tables;
  };
  DEVICE static Tiles& tiles() { return shared<Tiles>(); }

  DEVICE static u32 weight_row(u32 i) { return thread() / kRuns + i * (shape.threads / kRuns); }
  DEVICE static u32 token_row(u32 i) { return thread() / kPieces + i * (shape.threads / kPieces); }
  DEVICE static u32 run_in_block(u32 step) { return (step * kRuns + thread() % kRuns) % 8; }
  DEVICE static u32 weight_fragment(u32 i) { return 16 * (wave() % kWeightWaves * kWeightFragments + i); }
  DEVICE static u32 token_fragment(u32 i) { return 16 * (i * kTokenWaves + wave() / kWeightWaves); }

  // Past the last row it repeats that row. Past the width it repeats the last run, which meets zeros in x.
  DEVICE void fetch(u32 step) {
    const u8* block = weights_;
    u32 offset = 0;
    if constexpr (block_values(type) == 256) {
      block += step * kRuns / 8 * u32(row_bytes(type, 256));
    } else {
      offset = min(step * kRuns + thread() % kRuns, u32(op_.weight.width) / 32 - 1) * row_bytes(type, 32);
    }
    UNROLL for (u32 i = 0; i < kThreadRuns; ++i) {
      const u32 row = min(weight_row(i), weight_rows_ - 1);
      runs_[i].fetch(block + (row * u32(op_.weight.stride) + offset), run_in_block(step));
    }
    const u8* x = op_.x.row<u8>(first_token_) + 2 * step * shape.depth;
    UNROLL for (u32 i = 0; i < kThreadPieces; ++i) {
      pieces_[i] =
          load<u32x4>(x + (min(token_row(i), tokens_ - 1) * u32(op_.x.stride) + thread() % kPieces * 16));
    }
  }

  DEVICE void unpack(u32 step) {
    UNROLL for (u32 i = 0; i < kThreadRuns; ++i) {
      UNROLL for (u32 piece = 0; piece < 4; ++piece) {
        tiles().weights[weight_row(i)][piece * kRuns + thread() % kRuns] =
            runs_[i].unpack(piece, run_in_block(step), tiles().tables);
      }
    }
    UNROLL for (u32 i = 0; i < kThreadPieces; ++i) tiles().x[token_row(i)][thread() % kPieces] = pieces_[i];
  }

  DEVICE void multiply() {
    UNROLL for (u32 run = 0; run < kRuns; ++run) {
      Halves weights[kWeightFragments][2];
      UNROLL for (u32 w = 0; w < kWeightFragments; ++w) {
        const u32x4* row = tiles().weights[weight_fragment(w) + lane() % 16] + run;
        UNROLL for (u32 k = 0; k < 2; ++k) weights[w][k] = join(row[2 * k * kRuns], row[(2 * k + 1) * kRuns]);
      }
      UNROLL for (u32 t = 0; t < kTokenFragments; ++t) {
        if (kTokenFragments > 1 && token_fragment(t) >= tokens_) continue;
        const u32x4* row = tiles().x[token_fragment(t) + lane() % 16] + 4 * run;
        UNROLL for (u32 k = 0; k < 2; ++k) {
          const Halves x = join(row[2 * k], row[2 * k + 1]);
          UNROLL for (u32 w = 0; w < kWeightFragments; ++w) sums_[t][w] = wmma(x, weights[w][k], sums_[t][w]);
        }
      }
    }
  }

  DEVICE void write() {
    UNROLL for (u32 t = 0; t < kTokenFragments; ++t) {
      UNROLL for (u32 i = 0; i < 8; ++i) {
        const u32 token = token_fragment(t) + 2 * i + lane() / 16;
        if (token >= tokens_) continue;
        const float scale = (op_.scales + first_token_)[token];
        UNROLL for (u32 w = 0; w < kWeightFragments; ++w) {
          const u32 row = weight_fragment(w) + lane() % 16;
          if (row < weight_rows_)
            store(out_ + (token * u32(op_.out_stride) + 4 * row), sums_[t][w][i] * scale);
        }
      }
    }
  }

  const Product& op_;
  const u32 first_token_, tokens_, first_weight_, weight_rows_;
  const u8* const weights_;
  u8* const out_;
  Run<type> runs_[kThreadRuns];
  u32x4 pieces_[kThreadPieces];
  f32x8 sums_[kTokenFragments][kWeightFragments] = {};
};

template <Type type, ProductShape shape>
DEVICE void product(const Product& op) {
  const Group group = op.groups[grid_z()];
  if (grid_x() * shape.tokens < u32(group.rows)) TiledProduct<type, shape>(op, group).run();
}

}  // namespace

#define DEFINE_PRODUCTS(type)                                    \
  KERNEL(matmul_wide_##type) { product<Type::type, kWide>(op); } \
  KERNEL(matmul_narrow_##type) { product<Type::type, kNarrow>(op); }
HALOQ_FAST_TYPES(DEFINE_PRODUCTS)

}  // namespace haloq::gpu
