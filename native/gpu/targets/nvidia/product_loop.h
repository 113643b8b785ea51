// Packed weights and staged tokens stream through shared memory, some steps ahead of their use. A wave has 16
// or 8 rows of weights and all the tokens, and unpacks the weights straight into the registers of its
// products.
#pragma once

#include "../../kernels/product_tile.h"
#include "../../kernels/runs.h"

#define HALOQ_PRODUCT_SIZES(X, ...) \
  X(narrow, Narrow, __VA_ARGS__) X(medium, Medium, __VA_ARGS__) X(wide, Wide, __VA_ARGS__)

namespace haloq::gpu {

template <Type type, ProductShape shape>
class ProductLoop {
 public:
  DEVICE explicit ProductLoop(const Product& op)
      : op_(op),
        block_runs_(type == kAnyType ? op.block_runs : max<u32>(block_values(type) / 32, 1)),
        block_bytes_(type == kAnyType ? op.block_bytes : row_bytes(type, 32 * block_runs_)) {}

  // Dense weights are asked for while the last kernel still runs. The inputs of a product that follows
  // another are complete already, and they pass no cache that could be stale: so it waits only before it
  // writes.
  DEVICE void run() {
    if (op_.groups) await_last_kernel();
    const bool present = tile_.locate(op_, shape);
    if (present && !op_.groups && shape.tokens < 128) prefetch_weights();
    if (!op_.beside_last) await_last_kernel();
    admit_next_kernel();
    if (present) add_products();
    await_last_kernel();
    if (present && has_rows()) write();
  }

 private:
  DEVICE void add_products() {
    const u32 steps = (op_.runs + kRuns - 1) / kRuns;
    UNROLL for (u32 step = 0; step + 1 < shape.stages; ++step) copy(step, step, steps);
    tables().fill(shape.threads);
    const bool multiplies = has_rows();
    u32 stage = 0, spent = shape.stages - 1;
    ROLLED for (u32 step = 0; step < steps; ++step) {
      await_copies<shape.stages - 2>();
      if constexpr (kWideMma) show_copies_to_wide_mma();
      barrier();
      const auto copy_ahead = [&] { copy(step + shape.stages - 1, spent, steps); };
      if (!kCopiesMeanwhile) copy_ahead();
      if (multiplies) multiply(step, stage, copy_ahead);
      spent = stage;
      stage = stage + 1 == shape.stages ? 0 : stage + 1;
    }
  }

  static constexpr u32 kRuns = shape.depth / 32;
  static constexpr u32 kPanelBytes = 128 * shape.tokens;  // 64 values of each token
  static constexpr bool kWideMma = shape.wide_mma, kCopiesMeanwhile = kWideMma && shape.tokens == 128;
  static constexpr u32 kCopiers = shape.copiers ? shape.copiers : shape.threads;
  using Tables = typename Run<type>::template Tables<shape.table_copies>;

  struct Memory {
    u8 stages[shape.stages][shape.stage_bytes];
    Tables tables;
  };
  static_assert(sizeof(Memory) <= shape.shared_bytes);

  DEVICE static Tables& tables() { return large_shared<Memory>().tables; }
  DEVICE static u8* tokens_in(u32 stage) { return large_shared<Memory>().stages[stage]; }
  DEVICE static u32 own_row(u32 r) { return shape.wave_rows * wave() + lane_row(r); }
  DEVICE static u8* row_in(u32 stage, u32 row) {
    return tokens_in(stage) + (2 * shape.tokens * shape.depth + row * shape.weight_pitch);
  }
  DEVICE static u32 copier() { return thread() - (shape.threads - kCopiers); }

  DEVICE bool has_rows() const {
    return kCopiesMeanwhile ||
           for_whole_wave(shape.wave_rows * (kWideMma ? wave() & ~3 : wave()) < tile_.weight_rows);
  }

  // The blocks that begin before a run. `block_runs_` is a power of two.
  DEVICE u32 blocks_in(u32 runs) const { return runs >> __builtin_ctz(block_runs_); }
  // Of a byte of a row, from the cache line in which the tile begins.
  DEVICE u32 place_of(u32 row, u32 byte) const {
    return low_bits(tile_.weights) % 128 + row * tile_.stride + byte;
  }
  // A row is copied in aligned pieces, so it starts a little way into its place.
  DEVICE static u32 lead(u32 place) { return place & (16 - step_alignment(type)); }

  DEVICE void prefetch_weights() const {
    const u32 bytes = min<u32>(blocks_in(op_.runs) * block_bytes_, 512);
    for (u32 i = thread(); i < 4 * tile_.weight_rows; i += shape.threads) {
      if (i % 4 * 128 < bytes) prefetch(tile_.weights + (i / 4 * tile_.stride + i % 4 * 128));
    }
  }

  DEVICE void copy(u32 step, u32 stage, u32 steps) {
    if (step < steps && copier() < kCopiers) {
      copy_weights(step, stage);
      copy_tokens(step, stage);
    }
    end_copies();
  }

  // Eight lanes take one cache line: any other way takes shared memory four times as long. Rows that do not
  // exist keep whatever is there.
  DEVICE void copy_weights(u32 step, u32 stage) {
    constexpr u32 kLines = tiles(step_bytes(type, shape.depth) + 128 - step_alignment(type), 128);
    const u32 offset = blocks_in(step * kRuns) * block_bytes_;
    const u32 bytes = blocks_in(min((step + 1) * kRuns, op_.runs) + block_runs_ - 1) * block_bytes_ - offset;
    const u8* origin = tile_.weights - low_bits(tile_.weights) % 128 + lane() % 8 * 16;
    UNROLL for (u32 more = 0; more < shape.weight_rows; more += kCopiers / 8) {
      const u32 row = more + copier() / 8, start = place_of(row, offset);
      const u32 end = row < tile_.weight_rows ? lead(start) + bytes : 0;
      const i32 first = i32(lane() % 8 * 16) - i32(start & 112);
      UNROLL for (u32 line = 0; line < 128 * kLines; line += 128) {
        if (first + line < end)
          start_copy(row_in(stage, row) + (first + i32(line)), origin + (start & ~127) + line);
      }
    }
  }

  // Tokens that do not exist keep whatever is there. Their sums are not written.
  DEVICE void copy_tokens(u32 step, u32 stage) {
    constexpr u32 kPieces = shape.depth / 8, kAtOnce = kCopiers / kPieces;
    const u32 piece = copier() % kPieces, first = copier() / kPieces;
    if (shape.depth > kStagedDepth && step * shape.depth + 8 * piece >= u32(op_.x.width)) return;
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
    UNROLL for (u32 part = 0; part < kRuns / 4; ++part) {
      if (128 * part == kStagedDepth && step * kRuns + 4 * part >= op_.runs) break;
      u32 run =
          (kRuns < 8 ? step * kRuns & (block_runs_ - 1) : 0) + 4 * part + lane() % 4;  // from that block
      if (block_values(type) < 256) run = min(run, op_.runs - 1 - first_block * block_runs_);
      const u32 block = blocks_in(run) * block_bytes_, in_block = run & (block_runs_ - 1);
      Run<type> runs[shape.wave_rows / 8];
      fetch_runs(runs, op_.type, in_block, [&](u32 r) {
        return row_in(stage, own_row(r)) + (lead(place_of(own_row(r), first_block * block_bytes_)) + block);
      });
      UNROLL for (u32 piece = 0; piece < 4; ++piece) {
        u32x4 weights[shape.wave_rows / 8];
        UNROLL for (u32 r = 0; r < shape.wave_rows / 8; ++r) weights[r] =
            runs[r].unpack(piece, in_block, tables());
        multiply_piece(weights, tokens_in(stage), (2 * part + piece / 2) * kPanelBytes, piece % 2);
        if (kCopiesMeanwhile && piece == 0) copy_ahead();
      }
    }
    if constexpr (kWideMma) end_wide_mmas<0>();
  }

  // Eight tokens, 32 deep: one half of a panel.
  DEVICE static u32x4 load_tokens(const u8* panel, u32 half) {
    return load_matrices<false>(panel + 128 * (lane() % 8) + 16 * ((4 * half + lane() / 8) ^ lane() % 8));
  }

  DEVICE void multiply_piece(const u32x4 (&weights)[2], const u8* tile, u32 panel, u32 half) {
    const Rows first{weights[0][0], weights[1][0], weights[0][1], weights[1][1]};
    const Rows second{weights[0][2], weights[1][2], weights[0][3], weights[1][3]};
    if constexpr (kWideMma) {
      begin_wide_mmas();
      wide_mma(sums_, first, tile, panel + 64 * half);
      wide_mma(sums_, second, tile, panel + 64 * half + 32);
      end_wide_mmas<kCopiesMeanwhile ? 1 : 2>();
    } else {
      UNROLL for (u32 eight = 0; eight < shape.tokens / 8; ++eight) {
        const u32x4 tokens = load_tokens(tile + panel + 1024 * eight, half);
        mma(sums_ + 4 * eight, first, tokens[0], tokens[1]);
        mma(sums_ + 4 * eight, second, tokens[2], tokens[3]);
      }
    }
  }

  // Eight rows of weights are the columns of the product, and the tokens half of its rows.
  DEVICE void multiply_piece(const u32x4 (&weights)[1], const u8* tile, u32 panel, u32 half) {
    const u32x4 tokens = load_tokens(tile + panel, half);
    mma(sums_, Rows{tokens[0], 0, tokens[1], 0}, weights[0][0], weights[0][1]);
    mma(sums_, Rows{tokens[2], 0, tokens[3], 0}, weights[0][2], weights[0][3]);
  }

  DEVICE void write_columns() {
    const u32 token = lane_row(0);
    if (token >= tile_.tokens) return;
    const float scale = op_.scales[tile_.first_token + token];
    UNROLL for (u32 i = 0; i < 2; ++i) {
      const u32 row = 8 * wave() + column_of_sum(i);
      if (row < tile_.weight_rows) store(tile_.out + (token * tile_.out_stride + 4 * row), sums_[i] * scale);
    }
  }

  DEVICE void write() {
    if constexpr (shape.wave_rows == 8) return write_columns();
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
  ProductTile tile_ = {};
  const u32 block_runs_, block_bytes_;
  float sums_[shape.tokens / 2] = {};
};

}  // namespace haloq::gpu
