// Packed weights and staged tokens stream through shared memory, some steps ahead of their use. A wave has 16
// rows of weights and all the tokens, and unpacks the weights straight into the registers of its products.
#pragma once

#include "../../kernels/product_tile.h"
#include "../../kernels/runs.h"

#define HALOQ_PRODUCT_SIZES(X, ...) \
  X(narrow, Narrow, __VA_ARGS__) X(medium, Medium, __VA_ARGS__) X(wide, Wide, __VA_ARGS__)

namespace haloq::gpu {

template <Type type, ProductShape shape>
class ProductLoop {
 public:
  DEVICE ProductLoop(const Product& op, const ProductTile& tile)
      : op_(op),
        tile_(tile),
        block_runs_(type == kAnyType ? op.block_runs : max<u32>(block_values(type) / 32, 1)),
        block_bytes_(type == kAnyType ? op.block_bytes : row_bytes(type, 32 * block_runs_)) {
    // Past the last row it repeats that row.
    UNROLL for (u32 r = 0; r < 2; ++r) rows_[r] =
        tile.weights + min(own_row(r), tile.weight_rows - 1) * tile.stride;
  }

  DEVICE void run() {
    const u32 steps = (op_.runs + kRuns - 1) / kRuns;
    UNROLL for (u32 step = 0; step + 1 < shape.stages; ++step) copy(step, step, steps);
    tables().fill(shape.threads);
    u32 stage = 0, spent = shape.stages - 1;
    ROLLED for (u32 step = 0; step < steps; ++step) {
      await_copies<shape.stages - 2>();
      if constexpr (kWideMma) show_copies_to_wide_mma();
      barrier();
      multiply(step, stage, [&] { copy(step + shape.stages - 1, spent, steps); });
      spent = stage;
      stage = stage + 1 == shape.stages ? 0 : stage + 1;
    }
    write();
  }

 private:
  static constexpr u32 kRuns = shape.depth / 32;
  static constexpr u32 kPanelBytes = 128 * shape.tokens;  // 64 values of each token
  static constexpr bool kWideMma = kTarget == Target::Sm90 && shape.tokens == 128;
  using Tables = typename Run<type>::template Tables<shape.table_copies>;

  struct Memory {
    u8 stages[shape.stages][shape.stage_bytes];
    Tables tables;
  };
  static_assert(sizeof(Memory) <= shape.shared_bytes);

  DEVICE static Tables& tables() { return large_shared<Memory>().tables; }
  DEVICE static u8* tokens_in(u32 stage) { return large_shared<Memory>().stages[stage]; }
  DEVICE static u32 own_row(u32 r) { return 16 * wave() + lane_row(r); }
  DEVICE static u8* row_in(u32 stage, u32 r) {
    return tokens_in(stage) + (2 * shape.tokens * shape.depth + own_row(r) * shape.weight_pitch);
  }

  // The blocks that begin before a run. `block_runs_` is a power of two.
  DEVICE u32 blocks_in(u32 runs) const { return runs >> __builtin_ctz(block_runs_); }
  // A row is copied in aligned pieces, so it starts a little way into its place.
  DEVICE u32 lead(u32 r, u32 offset) const {
    return step_alignment(type) == 16 ? 0 : (low_bits(rows_[r]) + offset) & (16 - step_alignment(type));
  }

  DEVICE void copy(u32 step, u32 stage, u32 steps) {
    if (step < steps) {
      copy_weights(step, stage);
      copy_tokens(step, stage);
    }
    end_copies();
  }

  DEVICE void copy_weights(u32 step, u32 stage) {
    const u32 offset = blocks_in(step * kRuns) * block_bytes_;
    const u32 end = blocks_in(min((step + 1) * kRuns, op_.runs) + block_runs_ - 1) * block_bytes_;
    UNROLL for (u32 r = 0; r < 2; ++r) {
      const u32 early = lead(r, offset), own = lane() % 4 * 16;
      const u8* from = rows_[r] + (i32(offset + own) - i32(early));
      UNROLL for (u32 place = 0; place < shape.weight_pitch; place += 64) {
        if (place + own < end - offset + early) start_copy(row_in(stage, r) + own + place, from + place);
      }
    }
  }

  // Tokens that do not exist keep whatever is there. Their sums are not written.
  DEVICE void copy_tokens(u32 step, u32 stage) {
    constexpr u32 kPieces = shape.depth / 8, kAtOnce = shape.threads / kPieces;
    const u32 piece = thread() % kPieces, first = thread() / kPieces;
    const u8* from = op_.x.row<u8>(tile_.first_token + first) + (2 * step * shape.depth + 16 * piece);
    UNROLL for (u32 more = 0; more < shape.tokens; more += kAtOnce) {
      const u32 token = first + more,
                place = piece / 8 * kPanelBytes + 128 * token + (piece ^ token) % 8 * 16;
      if (token < tile_.tokens) start_copy(tokens_in(stage) + place, from + more * u32(op_.x.stride));
    }
  }

  // Past the width it repeats the last run, which meets zeros.
  template <class Meanwhile>
  DEVICE void multiply(u32 step, u32 stage, Meanwhile copy_ahead) {
    const u32 first_block = blocks_in(step * kRuns);
    if constexpr (!kWideMma) copy_ahead();
    UNROLL for (u32 part = 0; part < kRuns / 4; ++part) {
      const u32 run = min(step * kRuns + 4 * part + lane() % 4, op_.runs - 1);
      const u32 block = (blocks_in(run) - first_block) * block_bytes_, in_block = run & (block_runs_ - 1);
      Run<type> runs[2];
      fetch_runs(runs, op_.type, in_block,
                 [&](u32 r) { return row_in(stage, r) + (lead(r, first_block * block_bytes_) + block); });
      UNROLL for (u32 piece = 0; piece < 4; ++piece) {
        const u32x4 upper = runs[0].unpack(piece, in_block, tables());
        const u32x4 lower = runs[1].unpack(piece, in_block, tables());
        const Rows first{upper[0], lower[0], upper[1], lower[1]},
            second{upper[2], lower[2], upper[3], lower[3]};
        const u8* panel = tokens_in(stage) + (2 * part + piece / 2) * kPanelBytes;
        if constexpr (kWideMma) {
          begin_wide_mmas();
          wide_mma(sums_, first, panel + piece % 2 * 64);
          wide_mma(sums_, second, panel + piece % 2 * 64 + 32);
          piece < 3 ? end_wide_mmas<1>() : end_wide_mmas<0>();
          if (piece == 0) copy_ahead();
        } else {
          panel += 128 * (lane() % 8) + 16 * ((piece % 2 * 4 + lane() / 8) ^ lane() % 8);
          UNROLL for (u32 eight = 0; eight < shape.tokens / 8; ++eight) {
            const u32x4 tokens = load_matrices<false>(panel + 1024 * eight);
            mma(sums_ + 4 * eight, first, tokens[0], tokens[1]);
            mma(sums_ + 4 * eight, second, tokens[2], tokens[3]);
          }
        }
      }
    }
  }

  DEVICE void write() {
    if constexpr (kWideMma) {
      UNROLL for (float& sum : sums_) settle(sum);
    }
    // The scales are read first, since a store would hold back the load after it.
    constexpr u32 kAtOnce = shape.tokens < 32 ? shape.tokens : 32;
    UNROLL for (u32 first = 0; first < shape.tokens; first += kAtOnce) {
      const auto token = [&](u32 i) { return first + i / 2 * 8 + column_of_sum(i % 2); };
      float scales[kAtOnce / 4];
      UNROLL for (u32 i = 0; i < kAtOnce / 4; ++i) {
        scales[i] = op_.scales[tile_.first_token + min(token(i), tile_.tokens - 1)];
      }
      UNROLL for (u32 i = 0; i < kAtOnce / 4; ++i) {
        u8* out = tile_.out + (token(i) * tile_.out_stride + 4 * own_row(0));
        UNROLL for (u32 r = 0; r < 2; ++r) {
          const float sum = sums_[first / 2 + i / 2 * 4 + 2 * r + i % 2];
          if (token(i) < tile_.tokens && own_row(r) < tile_.weight_rows) store(out + 32 * r, sum * scales[i]);
        }
      }
    }
  }

  const Product& op_;
  const ProductTile tile_;
  const u32 block_runs_, block_bytes_;
  const u8* rows_[2];
  float sums_[shape.tokens / 2] = {};
};

}  // namespace haloq::gpu
