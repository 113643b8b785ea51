// A workgroup unpacks a tile of weights to F16 in shared memory, and its waves share that and the tokens.
#pragma once

#include "../../kernels/product_tile.h"
#include "../../kernels/runs.h"

#define HALOQ_PRODUCT_SIZES(X, ...) X(narrow, Narrow, __VA_ARGS__) X(wide, Wide, __VA_ARGS__)

namespace haloq::gpu {

template <Type type, ProductShape shape>
class ProductLoop {
 public:
  DEVICE explicit ProductLoop(const Product& op) : op_(op) {}

  DEVICE void run() {
    if (!tile_.locate(op_, shape)) return;
    tiles().tables.fill(shape.threads);
    const u32 steps = (op_.runs + kRuns - 1) / kRuns;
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
    typename Run<type>::template Tables<0> tables;
  };
  DEVICE static Tiles& tiles() { return shared<Tiles>(); }

  DEVICE static u32 weight_row(u32 i) { return thread() / kRuns + i * (shape.threads / kRuns); }
  DEVICE static u32 token_row(u32 i) { return thread() / kPieces + i * (shape.threads / kPieces); }
  DEVICE static u32 run_in_block(u32 step) { return (step * kRuns + thread() % kRuns) % 8; }
  DEVICE u32 weight_fragment(u32 i) const { return 16 * (wave_ % kWeightWaves * kWeightFragments + i); }
  DEVICE u32 token_fragment(u32 i) const { return 16 * (i * kTokenWaves + wave_ / kWeightWaves); }

  // In decode an expert has a token or two. The others keep whatever is there, and their sums are not
  // written.
  DEVICE bool has_tokens(u32 i) const {
    return shape.tokens > 16 || i == 0 || i * (shape.threads / kPieces) < tile_.tokens;
  }

  // Past the last row it repeats that row. Past the width it repeats the last run, which meets zeros in x.
  DEVICE void fetch(u32 step) {
    const u8* block = tile_.weights;
    const u32 run = min(step * kRuns + thread() % kRuns, op_.runs - 1);
    u32 offset = 0, in_block = run_in_block(step);
    if constexpr (type == kAnyType) {
      offset = (run >> __builtin_popcount(op_.block_runs - 1)) * op_.block_bytes;
      in_block = run & (op_.block_runs - 1);
    } else if constexpr (block_values(type) == 256) {
      block += step * kRuns / 8 * u32(row_bytes(type, 256));
    } else {
      offset = run * row_bytes(type, 32);
    }
    fetch_runs(runs_, op_.type, in_block, [&](u32 i) {
      return block + (min(weight_row(i), tile_.weight_rows - 1) * tile_.stride + offset);
    });
    const u8* x = op_.x.row<u8>(tile_.first_token) + 2 * step * shape.depth;
    UNROLL for (u32 i = 0; i < kThreadPieces; ++i) {
      if (!has_tokens(i)) break;
      pieces_[i] = load<u32x4>(
          x + (min(token_row(i), tile_.tokens - 1) * u32(op_.x.stride) + thread() % kPieces * 16));
    }
  }

  DEVICE void unpack(u32 step) {
    UNROLL for (u32 i = 0; i < kThreadRuns; ++i) {
      UNROLL for (u32 piece = 0; piece < 4; ++piece) {
        tiles().weights[weight_row(i)][piece * kRuns + thread() % kRuns] =
            runs_[i].unpack(piece, run_in_block(step), tiles().tables);
      }
    }
    UNROLL for (u32 i = 0; i < kThreadPieces; ++i) {
      if (!has_tokens(i)) break;
      tiles().x[token_row(i)][thread() % kPieces] = pieces_[i];
    }
  }

  DEVICE void multiply() {
    UNROLL for (u32 run = 0; run < kRuns; ++run) {
      Halves weights[kWeightFragments][2];
      UNROLL for (u32 w = 0; w < kWeightFragments; ++w) {
        const u32x4* row = tiles().weights[weight_fragment(w) + lane() % 16] + run;
        UNROLL for (u32 k = 0; k < 2; ++k) weights[w][k] = join(row[2 * k * kRuns], row[(2 * k + 1) * kRuns]);
      }
      UNROLL for (u32 t = 0; t < kTokenFragments; ++t) {
        if (kTokenFragments > 1 && token_fragment(t) >= tile_.tokens) continue;
        const u32x4* row = tiles().x[token_fragment(t) + lane() % 16] + 4 * run;
        UNROLL for (u32 k = 0; k < 2; ++k) {
          const Halves x = join(row[2 * k], row[2 * k + 1]);
          UNROLL for (u32 w = 0; w < kWeightFragments; ++w) sums_[t][w] = wmma(x, weights[w][k], sums_[t][w]);
        }
      }
    }
  }

  // A fragment's scales are read first, since a store would hold back the load after it.
  DEVICE void write() {
    const bool whole = tile_.tokens == shape.tokens && tile_.weight_rows == shape.weight_rows;
    UNROLL for (u32 t = 0; t < kTokenFragments; ++t) {
      const u32 first = token_fragment(t) + lane() / 16;
      f32x8 scales;
      UNROLL for (u32 i = 0; i < 8; ++i) {
        scales[i] = (op_.scales + tile_.first_token)[min(first + 2 * i, tile_.tokens - 1)];
      }
      const auto put = [&](auto exists) {
        UNROLL for (u32 w = 0; w < kWeightFragments; ++w) {
          const u32 row = weight_fragment(w) + lane() % 16, place = first * tile_.out_stride + 4 * row;
          UNROLL for (u32 i = 0; i < 8; ++i) {
            if (exists(first + 2 * i, row))
              store(tile_.out + 2 * i * tile_.out_stride + place, sums_[t][w][i] * scales[i]);
          }
        }
      };
      whole ? put([](u32, u32) { return true; })
            : put([&](u32 token, u32 row) { return token < tile_.tokens && row < tile_.weight_rows; });
    }
  }

  const Product& op_;
  const u32 wave_ = wave() % (shape.threads / 32);  // or each use would ask the lanes again
  ProductTile tile_;
  Run<type> runs_[kThreadRuns];
  u32x4 pieces_[kThreadPieces] = {};
  f32x8 sums_[kTokenFragments][kWeightFragments] = {};
};

}  // namespace haloq::gpu
