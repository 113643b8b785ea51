// What the host and the kernels agree on: each kernel's name, workgroup size and arguments.
// Unless said, a kernel's grid has one x for each row and one y for each kChunk columns that it works on.
#pragma once

#include "../operations.h"

namespace haloq::gpu {

constexpr i32 kChunk = 1024;

// ---- Moving

constexpr i32 kSpansPerLaunch = 64;
constexpr i32 kSpanChunkBytes = 16384;

// Grid: spans, chunks of the longest.
struct Spans {
  Span spans[kSpansPerLaunch];
};

// ---- Products

struct ProductShape {
  i32 threads;
  i32 tokens;
  i32 weight_rows;
  i32 depth;  // values of a row in one step
};

// Both add the same products in the same order, so the host is free to choose.
constexpr ProductShape kWide{256, 128, 128, 64};
constexpr ProductShape kNarrow{64, 16, 32, 256};
constexpr ProductShape kExact{64, 16, 64, 128};

// Rows of x that go through one matrix.
struct Group {
  const u8* weights;
  u8* out;  // the first row
  i32 first;
  i32 rows;
};

constexpr i32 kGroupsPerLaunch = 64;

// Grid: token tiles of the largest group, weight tiles, groups.
struct Product {
  i64 out_stride;
  View x;               // F32 if exact, else staged F16
  const float* scales;  // what each staged row was divided by
  View weight;          // the shape and type of every group's matrix
  Group groups[kGroupsPerLaunch];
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
};

// ---- Streams

constexpr i32 kWeighedRows = 4;  // in a workgroup

// ---- Attention

constexpr i32 kFastHeadWidth = 128;
constexpr i32 kFastEntryWidth = 512;
constexpr i32 kSparseHeads = 64;  // in a workgroup
constexpr i32 kLargestHeadWidth = 2048;

// ---- Selection

constexpr i32 kFastKeyWidth = 128;
constexpr i32 kScoredRows = 16;  // in a workgroup
constexpr i32 kScoredKeys = 64;

// The rows of `select` from `first_row` on. A position is an entry, or a place in the row's candidate blocks.
struct Scores {
  Select select;
  i64 first_row;
  View ranks;         // I32 [rows, positions]: the scores as ordered integers
  View queries;       // F16 [rows, padded heads * key width]
  View head_weights;  // [rows, heads padded to 16]
};

// ---- Sampling

struct SampleBlocks {
  Sample sample;
  View blocks;  // for each row, a sampling::Block for each block of its logits
};

template <class T>
struct Kernel {
  using Arguments = T;
  const char* name;
  i32 threads;
  i32 shared_bytes = 0;  // dynamic shared memory for each workgroup
};

namespace kernel {
#define DECLARE(name, Arguments, threads) constexpr Kernel<Arguments> name{#name, threads};
DECLARE(copy, Spans, 256)
DECLARE(zero, Zero, 256)
DECLARE(gather, Gather, 256)
DECLARE(pack, Pack, 32)
DECLARE(scale, Scale, 256)
DECLARE(add, Add, 256)
DECLARE(rms_norm, RmsNorm, 256)
DECLARE(layer_norm, LayerNorm, 256)
DECLARE(gelu, Gelu, 256)
DECLARE(rotate, Rotate, 256)
DECLARE(swiglu, Swiglu, 256)
DECLARE(add_rows, AddRows, 256)
DECLARE(pool, Pool, 256)
DECLARE(stream_weights, StreamWeights, 256)
DECLARE(read_streams, ReadStreams, 256)
DECLARE(write_streams, WriteStreams, 256)
DECLARE(engram_gate, EngramGate, 256)
DECLARE(matmul_stage, Stage, 256)
DECLARE(experts_stage_hidden, Stage, 256)
DECLARE(matmul_exact, Product, kExact.threads)
#define DECLARE_PRODUCTS(type) \
  DECLARE(matmul_wide_##type, Product, kWide.threads) DECLARE(matmul_narrow_##type, Product, kNarrow.threads)
// Other types go through matmul_exact.
#define HALOQ_FAST_TYPES(X) X(F32) X(F16) X(BF16) X(Q8_0) X(Q2_K) X(Q4_K) X(Q6_K) X(IQ2_XXS)
HALOQ_FAST_TYPES(DECLARE_PRODUCTS)
DECLARE(store_keys, StoreKeys, 256)
DECLARE(attention, Attention, 32)
DECLARE(attention_exact, Attention, 32)
DECLARE(sparse_attention, SparseAttention, 512)
DECLARE(sparse_attention_exact, SparseAttention, 32)
DECLARE(select_stage, Scores, 256)
DECLARE(select_score, Scores, 2 * kScoredKeys)
DECLARE(select_score_exact, Scores, kScoredKeys)
DECLARE(select_best, Scores, 256)
DECLARE(sample_summarise, SampleBlocks, 256)
DECLARE(sample_draw, SampleBlocks, 1024)
DECLARE(route, Route, 256)
#undef DECLARE_PRODUCTS
#undef DECLARE
}  // namespace kernel

}  // namespace haloq::gpu
