// The operations that models are made of. Every back end runs all of them.
//
// Rows are tokens from any mix of sequences. Operands are F32 unless said, and their rows may be strided. The
// bits of an output row depend only on that row's inputs: never on the other rows, their number or its place.
// Free of library headers, so GPU kernels can include it.
#pragma once

#include "formats/types.h"

namespace haloq {

// Entries of sequence state, which lie in pages. Entry j of a sequence is in page j / page_entries.
struct Pages {
  View table;   // I64 [sequences, pages]: the address of each page
  View starts;  // I32 [sequences + 1, 1]: sequence s has the operation's rows starts[s] to starts[s + 1]
  View owners;  // I32 [rows, 1]: the same the other way round, the sequence of each row
  i64 offset;   // bytes from a page's address to these entries, a multiple of 64
  i64 page_entries;
  i64 width;
  Type type;
};

// ---- Moving and converting

struct Span {
  u8* to;
  const u8* from;
  i64 bytes;
};

// No span's target overlaps any span's source. `spans` is host memory, valid during the launch call only.
struct Copy {
  const Span* spans;
  i64 count;
};

struct Zero {
  View out;  // any type
};

// out[i] = table[ids[i]] as F32, or table[i] without ids.
struct Gather {
  View out;
  View table;  // any float, quantised or packed type
  View ids;    // optional I32 [rows, 1]
};

// Rounds to the type of `out`: F32, BF16 or a packed type. To nearest, ties to even, saturating. With A the
// largest magnitude of a block, its scale is:
//   E4M3_32, E4M3_TAIL  2^ceil(log2(max(A, 1e-4) / 448))
//   E2M1_16             max(A, 6 * 2^-9) / 6, rounded to E4M3
//   E2M1_32             2^ceil(log2(max(A, 6 * 2^-126) / 6))
struct Pack {
  View out;
  View x;
};

// ---- Row by row

struct Scale {
  View x;
  float factor;
};

// x += factor * y. A y of one row is added to every row.
struct Add {
  View x;
  View y;
  float factor;
};

// out = weight * x / sqrt(mean(x^2) + epsilon). `out` may be `x`.
struct RmsNorm {
  View out;
  View x;
  View weight;  // optional [1, width]
  float epsilon;
};

// out = weight * (x - mean(x)) / sqrt(variance(x) + epsilon) + bias. `out` may be `x`.
struct LayerNorm {
  View out;
  View x;
  View weight;  // [1, width]
  View bias;
  float epsilon;
};

// In each head, turns the adjacent pairs (a, b) from value `first` on to (a cos - b sin, a sin + b cos).
struct Rotate {
  View x;
  View angles;  // [rows, 2 * pairs]: cos, sin, cos, sin...
  i64 head_width;
  i64 first;
  bool inverse;
};

// out = silu(min(gate, limit)) * clamp(up, -limit, limit). `out` may be `gate`. The limit may be infinite.
struct Swiglu {
  View out;
  View gate;
  View up;
  float limit;
};

// x *= (1 + erf(x / sqrt(2))) / 2. If `approximate`, tanh(sqrt(2 / pi) (x + 0.044715 x^3)) stands for the
// erf.
struct Gelu {
  View x;
  bool approximate;
};

// ---- Products

// out[i][j] = x[i] . weight[j]. Fast arithmetic may round both; exact arithmetic is F32 throughout.
// If x is G times as wide as `weight`, the g-th of G equal parts of x[i] meets the g-th part of the rows.
struct Matmul {
  View out;
  View x;
  View weight;  // any float or quantised type. Float weights may have any width
};

constexpr i32 kMostMatmuls = 4;

// A `Matmul` of one x with each of several weights, with the same bits. Absent ones come last.
struct Matmuls {
  View outs[kMostMatmuls];
  View x;
  View weights[kMostMatmuls];  // as wide as x
};

// ---- Mixture of experts

enum class Scoring : i32 {
  Softmax,       // s = exp(logit - the row's largest logit)
  SqrtSoftplus,  // s = sqrt(ln(1 + exp(logit)))
  Sigmoid,       // s = 1 / (1 + exp(-logit))
};

// With `choose`, ids = the experts with the largest s + bias in ascending order; ties go to the lower id.
// Without it, ids are given. Either way, weights = factor * s / (the sum of those s + 1e-20).
struct Route {
  View ids;  // I32 [rows, used]
  View weights;
  View logits;     // [rows, experts]
  View biases;     // optional [any, experts]
  View bias_rows;  // optional I32 [rows, 1]: which row of `biases`, else the first
  Scoring scoring;
  float factor;
  bool choose;
};

// A pair is one choice of one token, numbered token * used + choice. This sorts them by expert, stably.
struct GroupPairs {
  View pairs;   // I32 [tokens * used, 1]: the pair at each place
  View places;  // I32 [tokens, used]: the place of each pair
  View starts;  // I32 [1, experts + 1]: expert e has the places starts[e] to starts[e + 1]
  View ids;     // I32 [tokens, used]
  View tally;   // optional I32 [2, experts]: an expert that has pairs adds their number, and 1
};

// For the pair at place first + i, out[i] = down . (weights[token][choice] * swiglu(gate . x[token],
// up . x[token], limit)). An expert whose first address is 0 is passed over, and its rows keep what they
// hold.
struct Experts {
  View out;      // [any, width]
  View x;        // [tokens, width]
  View weights;  // [tokens, used]
  View pairs;    // from `GroupPairs`
  View starts;
  View matrices;  // I64 [experts, 3]: the addresses of gate, up and down, each contiguous and aligned to 8
                  // bytes
  i64 first;
  i64 hidden_width;
  Type gate_type;
  Type up_type;
  Type down_type;
  float limit;
};

// For each of a token's choices in order, sum[token] += parts[place - first], if `parts` has that row.
struct AddExperts {
  View sum;
  View parts;
  View places;  // from `GroupPairs`
  i64 first;
};

// ---- Attention with keys and values

constexpr i64 kKeyTile = 64;

// Writes the entries of `cache`, which is F16 or F32 and has kKeyTile entries in a page. An entry's width is
// that of a key plus a value. How they are arranged inside a page is up to the back end.
struct StoreKeys {
  View keys;  // [rows, key heads * head_width]
  View values;
  View positions;  // I32 [rows, 1]
  Pages cache;
  i64 head_width;  // a multiple of 16
};

// softmax(scale * q . k) v over the first `visible` entries of the row's sequence. Consecutive query heads
// share a key head. Entries that were never written hold any bits.
struct Attention {
  View out;
  View queries;
  View visible;  // I32 [rows, 1], at least 1
  Pages cache;
  i64 head_width;
  float scale;
};

// ---- Compressed, sparse attention. Here the entries of a page are plain rows, as `Pack` writes them.

// Packs each row of x into the entry `indices` of its sequence, unless that is -1.
struct StoreEntries {
  View x;
  View indices;   // I32 [rows, 1]
  Pages entries;  // F32, BF16 or packed
};

// A sequence keeps its last K = page_entries rows in its first page, that of position p as entry p % K. For
// each sequence in turn, `joined` gets the K rows before its new ones and then those, packed. The page then
// keeps the last K of all. Rows before position 0 hold any bits.
struct ExtendRecent {
  View joined;     // [rows + K * sequences, width], of the pages' type
  View x;          // the new rows
  View positions;  // I32 [rows, 1], consecutive in a sequence
  Pages recent;    // F32, BF16 or packed
};

// For each channel, the mean of `ratio` consecutive rows of `values`, weighted by the softmax of `gates`. If
// those are twice as wide as `out`, the group's second halves are pooled together with the previous group's
// first.
struct Pool {
  View out;
  View values;
  View gates;
  View groups;  // I32 [rows, 2]: the first row of the group, or -1 for zeros; and of the previous or -1
  i64 ratio;
};

enum class Candidates : i32 {
  None,
  Choose,    // also write the best blocks. A block scores as its best entry, and the newest always wins
  Restrict,  // select only inside the given blocks
};

// score(j) = sum over heads of head_weights[h] * max(0, query[h] . key[j]), for j < visible. Writes the best
// entries in ascending order, padded with -1; ties go to the lower index. Blocks are written the same way.
struct Select {
  View selected;      // I32 [rows, top]
  View queries;       // [rows * heads, key width], of the keys' type
  View head_weights;  // [rows, heads]
  View visible;       // I32 [rows, 1], may be 0
  Pages keys;         // F32 or E2M1_32
  Candidates candidates;
  View blocks;  // I32 [rows, top blocks], unless candidates is None
  i64 block_entries;
};

// An entry is both key and value for all heads. With a = q . e / sqrt(width) over the row's window entries
// and its global ones, out = sum(exp(a) e) / (exp(sink) + sum(exp(a))).
// With `angles`, the last values of each query first turn as in `Rotate`, and those of `out` turn back. With
// `rounds`, `out` is then rounded as `Pack` does to E4M3_32. With either, the queries may be overwritten.
struct SparseAttention {
  View out;
  View queries;   // [rows, heads * width]
  View sinks;     // [1, heads]
  View window;    // [any, width]: F32, BF16 or packed. The width is a multiple of 64
  View ranges;    // I32 [rows, 2]: the first row in `window`, and their number
  Pages entries;  // optional: F32, BF16 or packed
  View selected;  // with entries, either I32 [rows, top] as `Select` writes it,
  View visible;   // or I32 [rows, 1] to attend to all of that many
  View angles;    // optional [rows, 2 * pairs]
  bool rounds;

  constexpr Rotate turning(const View& x, bool back) const {
    return {x, angles, window.width, window.width - angles.width, back};
  }
  // Where `out` can be packed once the queries are spent.
  constexpr View room_to_round() const {
    return {queries.data, out.rows, out.width, queries.stride, Type::E4M3_32};
  }
};

// ---- Hyper-connections: each token has kStreams residual streams, side by side in one row.

constexpr i64 kStreams = 4;
constexpr i64 kStreamWeights = 2 * kStreams + kStreams * kStreams;

// With z = projection . norm(all the streams), writes the read weights sigmoid(scale[0] z + base) + epsilon,
// the write weights 2 sigmoid(scale[1] z + base), and the mixing matrix [source][target]: the row softmax of
// scale[2] z + base, plus epsilon; columns divided by (their sum + epsilon); then rounds - 1 times the same
// for rows and columns. A z of kStreams has read weights only.
struct StreamWeights {
  View out;  // [rows, kStreamWeights or kStreams]
  View streams;
  View projection;  // any float or quantised type
  View base;        // [1, as `out`]
  View scale;       // [1, 3 or 1]
  i64 rounds;
  float norm_epsilon;
  float epsilon;
};

// out = weight * norm(sum of read[j] * stream j).
struct ReadStreams {
  View out;
  View streams;
  View read;    // [rows, kStreams]
  View weight;  // [1, width]
  float epsilon;
};

// Stream j becomes write[j] * y + sum of mix[i][j] * stream i.
struct WriteStreams {
  View streams;
  View y;
  View weights;  // [rows, kStreamWeights], from `StreamWeights`
};

// With d = sum(norm(stream j) * query_norm[j] * key_norm[j] * norm(key j)) / sqrt(width),
// stream j += sigmoid(sign(d) sqrt(max(|d|, 1e-6))) * value.
struct EngramGate {
  View streams;
  View memory;      // [rows, (kStreams + 1) * width]: a key for each stream, then the value
  View query_norm;  // [kStreams, width]
  View key_norm;
  float epsilon;
};

// ---- Sampling. native/sample_rows.py mirrors these structs.

constexpr i32 kMostAlternatives = 20;
constexpr i32 kNotFinite = -1, kNothingAllowed = -2;  // in place of a token

struct SampleSettings {
  u32 key[2];       // with `position`, all that a draw depends on
  u32 vocabulary;   // how many of the logits count. With 0 the row is skipped
  u32 top_k;        // 0 for all
  float sharpness;  // 1 / temperature, or 0 to take the first of the best
  float top_p;
  float widest_gap;  // how far below the best value a token may lie: temperature * -ln(min_p)
  float repetition;  // divides a seen token's positive logit, and multiplies its negative one
  u32 position;
  i32 alternatives;  // at most the vocabulary; -1 for no log-probabilities at all
  i32 forced;        // the token to take, or -1
  i32 mask;          // a row of `masks`, or -1
  i32 adjustments;   // a row of `adjustments` that no other row has, or -1
  i32 edited;        // a token whose word there is first set to `edit`, or -1
  u32 edit;
};

// What was not asked for, or follows a token below 0, is undefined. Log-probabilities are of the plain
// logits.
struct SampleResult {
  i32 token;
  u32 checksum;  // the sum of (2 i + 1) * the bits of logit i
  float logprob;
  float masked_logprob;  // among the allowed tokens
  struct {
    i32 token;
    float logprob;
  } alternatives[kMostAlternatives];  // the likeliest first; ties go to the lower id
};

// Applies the adjustments, the mask, temperature, top_k, top_p and min_p in that order, and draws a token.
// Tokens that tie at a cut-off all stay.
struct Sample {
  View results;  // I32: a SampleResult for each row
  View logits;
  View settings;     // I32: a SampleSettings for each row
  View masks;        // I32 [any, width / 32 rounded up]: a bit for each allowed token, the first lowest
  View adjustments;  // I32 [any, width]: an F32 to add, whose lowest bit says instead that the token was seen
};

// ---- Normed heads and gates

// `out` and `x` each have `heads` equal parts, and a head is the first `head_width` values of one. Each head
// becomes weight * x / sqrt(mean(x^2) + epsilon). Then, for i < pairs, its values i and pairs + i turn as in
// `Rotate`. `out` may be `x`.
struct NormHeads {
  View out;
  View x;
  View weight;  // [1, head_width], or [1, heads * head_width] if each head has its own
  View angles;  // optional [rows, 2 * pairs]
  i64 heads;
  i64 head_width;
  float epsilon;
};

// x *= sigmoid(gates). `gates` may be `x`, or one column for the whole row.
struct SigmoidGate {
  View x;
  View gates;
};

// ---- Gated streams: a row has any number of residual streams, side by side.

// out = the mean over j of sigmoid(gates j) * stream j.
struct BlendStreams {
  View out;
  View streams;
  View gates;  // as `streams`
};

// Stream j += factor * sigmoid(gates[j]) * y.
struct InjectStreams {
  View streams;
  View y;
  View gates;  // [rows, streams]
  float factor;
};

// With d = query j . key j / sqrt(width), out[j] = sign(d) sqrt(max(|d|, 1e-6)).
struct MatchStreams {
  View out;  // [rows, streams]
  View queries;
  View keys;
};

// ---- Recent rows. A sequence's rows have consecutive positions, and some operations look back past the
// first. They find position p as entry p % page_entries of `earlier`, a ring of F32 rows in one page.

// out(p) = silu(the sum over t of taps[t] * x(p - (last t - t) * dilation)). Before position 0, x is zero.
struct Convolve {
  View out;
  View x;
  View taps;       // [any, width]
  View positions;  // I32 [rows, 1]
  Pages earlier;
  i64 dilation;
};

// A row that ends a block of `ratio` positions gets the block's mean, and any other row zeros. With `biases`,
// x is values and then gates, and the mean is weighted for each channel by the softmax of gate + bias.
struct PoolRecent {
  View out;
  View x;
  View biases;  // optional [ratio, width of out]
  View positions;
  Pages earlier;
  i64 ratio;
};

// From blocks of `ratio` positions to their positions, both as `Select` writes them. A row has as many blocks
// as fit, of those complete at its position. If `out` has room, its unfinished block follows.
struct ExpandBlocks {
  View out;  // I32 [rows, top * ratio], or with ratio - 1 more
  View blocks;
  View positions;
  i64 ratio;
};

// ---- The gated delta net

constexpr i64 kDeltaChunk = 8;
constexpr i64 kDeltaColumns = 32;

constexpr i64 delta_state_width(i64 key_width, i64 value_width) {
  return (value_width + kDeltaColumns - 1) / kDeltaColumns * kDeltaColumns * (key_width + kDeltaChunk);
}

// Each head has a matrix S [key width][value width], which is zero before position 0. With k and q divided by
// sqrt(their sum of squares + 1e-6), a row does S = diag(a) S, u = sigmoid(strength) (v - S'k), S += k u',
// and out = S'q / sqrt(key width). Head h takes key head h % their number. With z = decay + bias,
// ln(a) = rate * ln(1 + exp(z)), or least_log_decay * sigmoid(-rate * z) if that is not 0.
//
// S moves only at the ends of chunks, which fall at multiples of kDeltaChunk. A row is computed from S at its
// chunk's start and the chunk's k, a and u so far, so its bits do not depend on where a pass began, and most
// decode steps only read S. For each kDeltaColumns columns, a head's entry has S, then the chunk's u.
struct DeltaNet {
  View out;
  View queries;
  View keys;
  View values;
  View strengths;  // [rows, heads]
  View decays;     // [rows, heads], or [rows, heads * key_width] if each channel has its own
  View biases;     // [1, as `decays`]
  View rates;      // [1, heads], negative
  View positions;
  Pages earlier_keys;  // rings of kDeltaChunk rows
  Pages earlier_decays;
  Pages state;  // F32: head h is entry first_head + h
  i64 first_head;
  i64 key_width;
  float least_log_decay;
};

// Each operation has one name everywhere: its Python method, its rules in checks.cpp, and its kernel in
// cpu/kernels and gpu/kernels. Where the GPU needs several kernels, their names begin with it.
#define HALOQ_OPERATIONS(X)            \
  X(Copy, copy)                        \
  X(Zero, zero)                        \
  X(Gather, gather)                    \
  X(Pack, pack)                        \
  X(Scale, scale)                      \
  X(Add, add)                          \
  X(RmsNorm, rms_norm)                 \
  X(LayerNorm, layer_norm)             \
  X(Rotate, rotate)                    \
  X(Swiglu, swiglu)                    \
  X(Gelu, gelu)                        \
  X(Matmul, matmul)                    \
  X(Matmuls, matmuls)                  \
  X(GroupPairs, group_pairs)           \
  X(Route, route)                      \
  X(Experts, experts)                  \
  X(AddExperts, add_experts)           \
  X(StoreKeys, store_keys)             \
  X(Attention, attention)              \
  X(StoreEntries, store_entries)       \
  X(ExtendRecent, extend_recent)       \
  X(NormHeads, norm_heads)             \
  X(SigmoidGate, sigmoid_gate)         \
  X(BlendStreams, blend_streams)       \
  X(InjectStreams, inject_streams)     \
  X(MatchStreams, match_streams)       \
  X(Convolve, convolve)                \
  X(PoolRecent, pool_recent)           \
  X(ExpandBlocks, expand_blocks)       \
  X(DeltaNet, delta_net)               \
  X(Pool, pool)                        \
  X(Select, select)                    \
  X(SparseAttention, sparse_attention) \
  X(StreamWeights, stream_weights)     \
  X(ReadStreams, read_streams)         \
  X(WriteStreams, write_streams)       \
  X(Sample, sample)                    \
  X(EngramGate, engram_gate)

}  // namespace haloq
