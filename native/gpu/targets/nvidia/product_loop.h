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

  // The first weights are asked for while the last kernel still runs.
  DEVICE void run() {
    if (op_.groups && !op_.groups_ready) await_last_kernel();
    const bool present = tile_.locate(op_, shape);
    if (present) {
      UNROLL for (u32 step = 0; step + 1 < shape.stages; ++step) copy_weights(step, step);
      tables().fill(shape.threads);
    }
    await_inputs();
    if (present) add_products();
    if (present && has_rows()) write();
    await_end();
  }

 private:
  DEVICE void add_products() {
    UNROLL for (u32 step = 0; step + 1 < shape.stages; ++step) copy_tokens(step, step), end_copies();
    const bool multiplies = has_rows();
    u32 stage = 0, spent = shape.stages - 1;
    ROLLED for (u32 step = 0; step < steps(); ++step) {
      await_copies<shape.stages - 2>();
      if (kWideMma && is_copier()) show_copies_to_wide_mma();
      barrier();
      const auto copy_ahead = [&] {
        copy_weights(step + shape.stages - 1, spent);
        copy_tokens(step + shape.stages - 1, spent);
        end_copies();
      };
      if (!kCopiesMeanwhile) copy_ahead();
      if (multiplies) multiply(step, stage, copy_ahead);
      spent = stage;
      stage = stage + 1 == shape.stages ? 0 : stage + 1;
    }
  }

  static constexpr u32 kRuns = shape.depth / 32, kLaneRuns = shape.wave_rows / 8;
  static constexpr bool kNarrow = shape.tokens == 8;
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
  DEVICE static bool is_copier() { return !shape.copiers || copier() < kCopiers; }
  DEVICE u32 steps() const { return (op_.runs + kRuns - 1) / kRuns; }

  // Of 16 bytes in a panel. The turns keep the lanes of a load in different banks.
  DEVICE static u32 panel_place(u32 token, u32 piece) {
    return 128 * token + (piece ^ (kNarrow ? 4 * token : token)) % 8 * 16;
  }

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

  // Eight lanes take one cache line: any other way takes shared memory four times as long. Rows that do not
  // exist keep whatever is there. Those that are kAlike apart lie alike in their lines.
  DEVICE void copy_weights(u32 step, u32 stage) {
    if (step >= steps() || !is_copier()) return;
    constexpr u32 kLines = tiles(step_bytes(type, shape.depth) + 128 - step_alignment(type), 128);
    constexpr u32 kAtOnce = kCopiers / 8, kPeriod = 128 / step_alignment(type);
    constexpr u32 kAlike = kPeriod < kAtOnce             ? kAtOnce
                           : kPeriod < shape.weight_rows ? kPeriod
                                                         : shape.weight_rows;
    const u32 offset = blocks_in(step * kRuns) * block_bytes_;
    const u32 bytes = blocks_in(min((step + 1) * kRuns, op_.runs) + block_runs_ - 1) * block_bytes_ - offset;
    const u8* origin = tile_.weights - low_bits(tile_.weights) % 128 + lane() % 8 * 16;
    UNROLL for (u32 unlike = 0; unlike < kAlike; unlike += kAtOnce) {
      const u32 row = unlike + copier() / 8, start = place_of(row, offset), end = lead(start) + bytes;
      const i32 first = i32(lane() % 8 * 16) - i32(start & 112);
      UNROLL for (u32 more = 0; more < shape.weight_rows; more += kAlike) {
        const u8* from = origin + (start & ~127) + u64{more} * tile_.stride;
        UNROLL for (u32 line = 0; line < 128 * kLines; line += 128) {
          if (first + line < end && row + more < tile_.weight_rows)
            start_copy(row_in(stage, row) + first + (more * shape.weight_pitch + line), from + line);
        }
      }
    }
  }

  // Tokens that do not exist keep whatever is there. Their sums are not written.
  DEVICE void copy_tokens(u32 step, u32 stage) {
    if (step >= steps() || !is_copier()) return;
    constexpr u32 kPieces = shape.depth / 8, kAtOnce = kCopiers / kPieces;
    const u32 piece = copier() % kPieces, first = copier() / kPieces;
    if (shape.depth > kStagedDepth && step * shape.depth + 8 * piece >= u32(op_.x.width)) return;
    const u8* from = op_.x.row<u8>(tile_.first_token + first) + (2 * step * shape.depth + 16 * piece);
    UNROLL for (u32 more = 0; more < shape.tokens; more += kAtOnce) {
      const u32 token = first + more, place = piece / 8 * kPanelBytes + panel_place(token, piece);
      if (token < tile_.tokens) start_copy(tokens_in(stage) + place, from + more * u32(op_.x.stride));
    }
  }

  // Past the width it repeats the last run, which meets zeros. A wave of eight rows leaves half of each
  // product idle.
  template <class Meanwhile>
  DEVICE void multiply(u32 step, u32 stage, Meanwhile copy_ahead) {
    const u32 first_block = blocks_in(step * kRuns);
    UNROLL for (u32 part = 0; part < kRuns / 4; ++part) {
      if (128 * part == kStagedDepth && step * kRuns + 4 * part >= op_.runs) break;
      u32 run =
          (kRuns < 8 ? step * kRuns & (block_runs_ - 1) : 0) + 4 * part + lane() % 4;  // from that block
      if (block_values(type) < 256) run = min(run, op_.runs - 1 - first_block * block_runs_);
      const u32 block = blocks_in(run) * block_bytes_, in_block = run & (block_runs_ - 1);
      Run<type> runs[kLaneRuns];
      fetch_runs(runs, op_.type, in_block, [&](u32 r) {
        return row_in(stage, own_row(r)) + lead(place_of(own_row(r), first_block * block_bytes_)) + block;
      });
      UNROLL for (u32 piece = 0; piece < 4; ++piece) {
        u32x4 weights[2];
        UNROLL for (u32 r = 0; r < 2; ++r) {
          weights[r] = r < kLaneRuns ? runs[r].unpack(piece, in_block, tables())
                                     : u32x4{any_word(), any_word(), any_word(), any_word()};
        }
        multiply_piece(weights, tokens_in(stage), 4 * part + piece);
        if (kCopiesMeanwhile && piece == 0) copy_ahead();
      }
    }
    if constexpr (kWideMma) end_wide_mmas<0>();
  }

  // A piece is 32 deep: one half of a panel.
  DEVICE void multiply_piece(const u32x4 (&weights)[2], const u8* tile, u32 piece) {
    const Rows first{weights[0][0], weights[1][0], weights[0][1], weights[1][1]};
    const Rows second{weights[0][2], weights[1][2], weights[0][3], weights[1][3]};
    const u32 panel = piece / 2 * kPanelBytes, half = piece % 2;
    if constexpr (kWideMma) {
      begin_wide_mmas();
      wide_mma(sums_, first, tile, panel + 64 * half);
      wide_mma(sums_, second, tile, panel + 64 * half + 32);
      end_wide_mmas<kCopiesMeanwhile ? 1 : 2>();
    } else if constexpr (kNarrow) {
      u32x4& tokens = tokens_[piece % 4];
      load_if(lane_row(0) < tile_.tokens, tokens,
              tile + panel + panel_place(lane_row(0), 4 * half + lane() % 4));
      mma(sums_, first, tokens[0], tokens[1]);
      mma(sums_, second, tokens[2], tokens[3]);
    } else {
      UNROLL for (u32 eight = 0; eight < shape.tokens / 8; ++eight) {
        const u32x4 tokens = load_matrices<false>(tile + panel + 1024 * eight +
                                                  panel_place(lane() % 8, 4 * half + lane() / 8));
        mma(sums_ + 4 * eight, first, tokens[0], tokens[1]);
        mma(sums_ + 4 * eight, second, tokens[2], tokens[3]);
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
        UNROLL for (u32 r = 0; r < kLaneRuns; ++r) {
          const float sum = sums_[first / 2 + i / 2 * 4 + 2 * r + i % 2];
          if (token(i) < tile_.tokens && own_row(r) < tile_.weight_rows) store(out + 32 * r, sum * scales[i]);
        }
      }
    }
  }

  const Product& op_;
  ProductTile tile_ = {};
  const u32 block_runs_, block_bytes_;
  u32x4 tokens_[4] = {};
  float sums_[shape.tokens / 2] = {};
};

}  // namespace haloq::gpu
