// What the host and the kernels agree on: each kernel's name, workgroup size and arguments.
// Unless said, a kernel's grid has one x for each row and one y for each kChunk columns that it works on.
#pragma once

#include "../operations.h"
#include "targets/shapes.h"

namespace haloq::gpu {

constexpr i32 kChunk = 1024;

// ---- Moving

constexpr i32 kPackThreads = 128;
constexpr i32 kSpansPerLaunch = 64;
constexpr i32 kSpanChunkBytes = 16384;

// Grid: spans, chunks of the longest.
struct Spans {
  Span spans[kSpansPerLaunch];
};

// ---- Products

// Staged rows that go through one expert: as many as a workgroup takes, or fewer.
struct Group {
  const u8* matrices[3];
  u32 first;
  u32 tokens;
};

struct Matrix {
  const u8* weights;  // without groups
  u8* out;
  u32 role;  // with groups: which of their matrices
  u32 rows;
  u32 stride, out_stride;
  u32 first_token;  // among the staged rows
};

constexpr i32 kMatricesPerLaunch = 8;

// Grid: tiles of tokens, tiles of weights, matrices. With groups it is tiles of weights, groups, matrices.
struct Product {
  View x;               // F32 if exact, else staged F16
  const float* scales;  // what each staged row was divided by
  const Group* groups;  // for experts
  u32 tokens;           // otherwise
  Type type;
  u32 runs;  // of 32 values, in a row
  u32 block_runs, block_bytes;
  u32 tile_rows;      // of weights, in a workgroup
  bool groups_ready;  // the launch before it does not write them
  Matrix matrices[kMatricesPerLaunch];
};

// Makes the x of a product. An F16 `out` is padded with zeros, and each row scaled into range by a power of
// two. Grid: rows, equal parts of a row. Each part becomes a row, all the first parts first.
struct Stage {
  View out;
  float* scales;
  View x;        // as wide as one part
  View pairs;    // for experts: which choice each row is
  View weights;  // for experts
  View up;       // for their hidden rows, where x is the gate
  float limit;
  bool narrow;  // for products of that size
};

struct GroupList {
  Stage stage;
  View matrices;
  const u32* starts;
  Group* groups;
  u32 first;   // the place of the first staged row
  u32 tokens;  // the most in a group
  u32 most_groups;
};

constexpr i32 kMostExperts = 2048;

// ---- Streams

constexpr i64 kFewWeighedRows = 64;
constexpr u32 weighed_rows(i64 rows) { return rows > kFewWeighedRows ? 8 : 2; }  // in a workgroup
constexpr u32 kStreamSums = kStreamWeights + 1;  // the products with the projection, then the squares

struct StreamSums {
  StreamWeights weights;
  View sums;  // [rows, chunks * kStreamSums]
};

// ---- Attention

constexpr i32 kLargestHeadWidth = 2048;
constexpr i32 kAttentionWaves = 4;
constexpr i32 kSegmentEntries = 256;
constexpr i32 kJoinedColumns = 64;

struct SplitAttention {
  Attention attention;
  View sums;        // [segments * rows, as out], if each segment has waves of its own
  View statistics;  // [segments * rows, 2 * heads]: the largest score and the total weight
};

constexpr i32 kMeanHeads = 64, kMeanColumns = 64;

struct SharedHeads {
  SparseAttention attention;
  u32 heads;  // in a workgroup: a multiple of 16, up to sparse_heads
  // Only where it is split in two kernels.
  u32 shares = 0;  // of a row's tiles
  u32 most_tiles = 0;
  View tiles = {};        // [rows * most_tiles, scored_tile_bytes]
  View tile_counts = {};  // I32 [rows, 1]
};

// ---- Selection

constexpr i32 kFastKeyWidth = 128;
constexpr i32 kScoredKeys = 64;

// The rows of `select` from `first_row` on. A position is an entry, or a place in the row's candidate blocks.
struct Scores {
  Select select;
  i64 first_row;
  u32 rows_together;  // in a workgroup
  View ranks;         // I32 [rows, positions]: the scores as ordered integers
  View queries;       // F16 [rows, padded heads * key width], as fragments
  View head_weights;  // [rows, heads padded to 16]
};

// ---- Sampling

struct SampleBlocks {
  Sample sample;
  View blocks;  // for each row, a sampling::Block for each block of its logits
};

// ---- The delta net

constexpr i32 kLargestDeltaKeyWidth = 128;
constexpr i32 kDeltaPanels = 2;  // of kDeltaColumns, in a workgroup

constexpr Workgroup delta_workgroup(Target target) {
  return target == Target::Gfx1151 ? Workgroup{32 * kDeltaChunk} : Workgroup{32 * kDeltaChunk, 60 * 1024, 2};
}

// ---- Fused rows

// Operations in which a workgroup of 256 needs only its own row. A launch can take it through several.
// clang-format off
#define HALOQ_ROW_STEPS(X)                                                                       \
  X(Scale, scale) X(Add, add) X(RmsNorm, rms_norm) X(Rotate, rotate) X(Swiglu, swiglu)           \
  X(SigmoidGate, sigmoid_gate) X(AddExperts, add_experts) X(StoreKeys, store_keys)               \
  X(StreamSums, stream_weights) X(ReadStreams, read_streams) X(WriteStreams, write_streams)      \
  X(Stage, matmul_stage)
// clang-format on

struct RowStep {
#define HALOQ_KIND(Op, name) Op,
#define HALOQ_MEMBER(Op, name) Op name;
  enum class Kind : u32 { HALOQ_ROW_STEPS(HALOQ_KIND) };
  constexpr RowStep() : arguments{} {}

  Kind kind = {};
  u32 chunks = 0;  // the y of its own kernel's grid
  union {
    u8 arguments[sizeof(StoreKeys)];
    HALOQ_ROW_STEPS(HALOQ_MEMBER)
  };
#undef HALOQ_MEMBER
#undef HALOQ_KIND
};

constexpr u32 kMostRowSteps = 4;

struct FusedRows {
  RowStep steps[kMostRowSteps];
  u64 count = 0;
};

template <class T>
struct Kernel {
  using Arguments = T;
  const char* name;
  i32 threads;
  i32 shared_bytes = 0;  // dynamic shared memory for each workgroup
  i32 least_resident =
      0;  // workgroups on a compute unit. NVIDIA's compiler may use the registers that they leave

  constexpr Kernel on(Target) const { return *this; }
};

// One whose workgroup differs by target.
template <class T>
struct TunedKernel {
  using Arguments = T;
  const char* name;
  Workgroup (*workgroup)(Target);

  constexpr Kernel<T> on(Target target) const {
    return {name, workgroup(target).threads, workgroup(target).shared_bytes,
            workgroup(target).least_resident};
  }
};

template <Type unpacker, Tokens size>
constexpr Workgroup product_workgroup(Target target) {
  const ProductShape shape = product_shape(target, unpacker, size);
  return {shape.threads, shape.shared_bytes, shape.least_resident};
}

namespace kernel {
#define DECLARE(name, Arguments, ...) constexpr Kernel<Arguments> name{#name, __VA_ARGS__};
#define DECLARE_TUNED(name, Arguments, ...) constexpr TunedKernel<Arguments> name{#name, __VA_ARGS__};
DECLARE(copy, Spans, 256)
DECLARE(zero, Zero, 256)
DECLARE(gather, Gather, 256)
DECLARE(pack, Pack, kPackThreads)
DECLARE(store_entries, StoreEntries, kPackThreads)
DECLARE(extend_recent, ExtendRecent, kPackThreads)
DECLARE(scale, Scale, 256)
DECLARE(add, Add, 256)
DECLARE(rms_norm, RmsNorm, 256)
DECLARE(layer_norm, LayerNorm, 256)
DECLARE(gelu, Gelu, 256)
DECLARE(rotate, Rotate, 256)
DECLARE(swiglu, Swiglu, 256)
DECLARE(add_experts, AddExperts, 256)
DECLARE(norm_heads, NormHeads, 32)
DECLARE(norm_heads_wide, NormHeads, 256)
DECLARE(sigmoid_gate, SigmoidGate, 256)
DECLARE(blend_streams, BlendStreams, 256)
DECLARE(inject_streams, InjectStreams, 256)
DECLARE(match_streams, MatchStreams, 256)
DECLARE(convolve, Convolve, 256)
DECLARE(pool_recent, PoolRecent, 256)
DECLARE(expand_blocks, ExpandBlocks, 256)
DECLARE_TUNED(delta_net, DeltaNet, delta_workgroup)
DECLARE(pool, Pool, 256)
DECLARE(stream_weights_sum, StreamSums, 256)
DECLARE(stream_weights_sum_few, StreamSums, 256)
DECLARE(stream_weights, StreamSums, 32)
DECLARE(read_streams, ReadStreams, 256)
DECLARE(write_streams, WriteStreams, 256)
DECLARE(fused_rows, FusedRows, 256)
DECLARE(engram_gate, EngramGate, 256)
DECLARE(matmul_stage, Stage, 256)
DECLARE(experts_stage, GroupList, 256)
DECLARE(experts_stage_hidden, Stage, 256)
DECLARE(matmul_exact, Product, kExact.threads)
#define DECLARE_PRODUCTS(name, type)                                                    \
  DECLARE_TUNED(matmul_narrow_##name, Product, product_workgroup<type, Tokens::Narrow>) \
  DECLARE_TUNED(matmul_medium_##name, Product, product_workgroup<type, Tokens::Medium>) \
  DECLARE_TUNED(matmul_wide_##name, Product, product_workgroup<type, Tokens::Wide>)
HALOQ_UNPACKERS(DECLARE_PRODUCTS)
DECLARE(store_keys, StoreKeys, 256)
DECLARE(attention, SplitAttention, 32 * kAttentionWaves, 0, 1)
DECLARE(attention_64, SplitAttention, 32 * kAttentionWaves, 0, 1)
DECLARE(attention_128, SplitAttention, 32 * kAttentionWaves, 0, 1)
DECLARE(attention_256, SplitAttention, 32 * kAttentionWaves, 0, 1)
DECLARE(attention_join, SplitAttention, 256)
DECLARE(attention_exact, Attention, 32)
DECLARE_TUNED(sparse_attention, SharedHeads, sparse_workgroup<>)
DECLARE_TUNED(sparse_attention_512, SharedHeads, sparse_workgroup<>)
DECLARE_TUNED(sparse_scores, SharedHeads, sparse_workgroup<2>)
DECLARE(sparse_mean, SharedHeads, 2 * kMeanHeads, 0, 1)
DECLARE(sparse_attention_exact, SparseAttention, 32)
DECLARE(select_stage, Scores, 256)
DECLARE(select_score, Scores, 2 * kScoredKeys)
DECLARE(select_score_128, Scores, 2 * kScoredKeys)
DECLARE(select_score_exact, Scores, kScoredKeys)
DECLARE(select_best, Scores, 256)
DECLARE(sample_summarise, SampleBlocks, 256)
DECLARE(sample_draw, SampleBlocks, 1024)
DECLARE(route, Route, 32)
DECLARE(group_pairs, GroupPairs, 256)
#undef DECLARE_PRODUCTS
#undef DECLARE_TUNED
#undef DECLARE
}  // namespace kernel

}  // namespace haloq::gpu
