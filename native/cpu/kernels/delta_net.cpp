// The gated delta net, a chunk at a time. With G the product of the chunk's decays so far, and K the chunk's
// keys, each decayed since its own row, the state is diag(G) S + K'U. So S'k and S'q need one reading of S.
#include <cmath>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/pages.h"

namespace haloq::cpu::HALOQ_ISA {
namespace {

constexpr int kVectors = kDeltaColumns / kLanes;

// Products of decays soon become subnormal, which some CPUs take a hundred times longer to multiply.
INLINE Floats decayed(Floats x, Floats decay) {
  x *= decay;
  return greater(x, -x) < 1e-20f ? Floats{} : x;
}

float softplus(float x) { return x > 20 ? x : static_cast<float>(std::log1p(double{exp(x)})); }

// One head of one sequence.
class Head {
 public:
  Head(const DeltaNet& op, i64 first_row, i64 head, Scratch scratch)
      : op_(op),
        head_(head),
        key_width_(op.key_width),
        value_width_(op.out.width / op.strengths.width),
        key_column_(head * key_width_ % op.keys.width),
        state_(reinterpret_cast<float*>(SequencePages(op.state, first_row).entry(op.first_head + head))),
        decay_(scratch.take<float>(key_width_)),
        total_decay_(scratch.take<float>(key_width_)),
        keys_(scratch.take<float>(kDeltaChunk * key_width_)),
        state_keys_(scratch.take<float>(kDeltaChunk * key_width_)),
        state_queries_(scratch.take<float>(kDeltaChunk * key_width_)) {}

  // Takes the rows from `row` to the end of its chunk, or to `stop`. Returns the next row.
  i64 take_chunk(i64 row, i64 stop) {
    const i64 position = int_at(op_.positions, row), begin = position % kDeltaChunk;
    const i64 end = lesser(kDeltaChunk, begin + stop - row);
    for (i64 i = 0; i < key_width_; ++i) total_decay_[i] = 1;
    for (i64 t = 0; t < end; ++t) {
      const i64 ahead = greater<i64>(t - begin, 0), back = greater<i64>(begin - t, 0);
      add_key(t, row_before(op_.keys, op_.earlier_keys, row + ahead, position + ahead, back),
              row_before(op_.decays, op_.earlier_decays, row + ahead, position + ahead, back));
      if (t >= begin) add_query(t, op_.queries.row(row + ahead));
    }
    for (i64 column = 0; column < value_width_; column += kDeltaColumns) {
      float* panel = state_ + column * (key_width_ + kDeltaChunk);
      if (position == 0) std::memset(panel, 0, key_width_ * kDeltaColumns * sizeof(float));
      for (i64 t = begin; t < end; ++t) answer(t, row + t - begin, panel, column);
      if (end == kDeltaChunk) fold(panel);
    }
    return row + end - begin;
  }

 private:
  void to_unit_length(float* out, const float* row, float factor) const {
    const float* x = row + key_column_;
    factor /= __builtin_sqrtf(dot(x, x, key_width_) + 1e-6f);
    for_vectors(key_width_,
                [&](i64 i, int count) { store_some(out + i, load_some(x + i, count) * factor, count); });
  }

  void find_decay(const float* logits) {
    const i64 width = op_.decays.width / op_.strengths.width, first = head_ * width;
    const float rate = op_.rates.row(0)[head_];
    for_vectors(width, [&](i64 i, int count) {
      Floats z = load_some(logits + first + i, count) + load_some(op_.biases.row(0) + first + i, count);
      for (int lane = 0; op_.least_log_decay == 0 && lane < count; ++lane) z[lane] = softplus(z[lane]);
      store_some(decay_ + i,
                 exp(op_.least_log_decay == 0 ? rate * z : op_.least_log_decay * sigmoid(-rate * z)), count);
    });
    for (i64 i = width; i < key_width_; ++i) decay_[i] = decay_[0];
  }

  void add_key(i64 t, const float* keys, const float* logits) {
    find_decay(logits);
    for_vectors(key_width_, [&](i64 i, int count) {
      const Floats decay = load_some(decay_ + i, count);
      const auto apply = [&](float* x) { store_some(x + i, decayed(load_some(x + i, count), decay), count); };
      apply(total_decay_);
      for (i64 earlier = 0; earlier < t; ++earlier) apply(keys_ + earlier * key_width_);
    });
    to_unit_length(keys_ + t * key_width_, keys, 1);
  }

  void add_query(i64 t, const float* queries) {
    float *key = keys_ + t * key_width_, *query = state_queries_ + t * key_width_;
    to_unit_length(query, queries, 1 / __builtin_sqrtf(key_width_));
    for (i64 i = 0; i < t; ++i) key_matches_[t][i] = dot(keys_ + i * key_width_, key, key_width_);
    for (i64 i = 0; i <= t; ++i) query_matches_[t][i] = dot(keys_ + i * key_width_, query, key_width_);
    for_vectors(key_width_, [&](i64 i, int count) {
      const Floats decay = load_some(total_decay_ + i, count);
      store_some(state_keys_ + t * key_width_ + i, load_some(key + i, count) * decay, count);
      store_some(query + i, load_some(query + i, count) * decay, count);
    });
  }

  void answer(i64 t, i64 row, float* panel, i64 column) const {
    Floats recalled[kVectors] = {}, out[kVectors] = {};
    const auto add = [&](const float* values, float by_key, float by_query) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        recalled[v] = fma(splat(by_key), load<Floats>(values + v * kLanes), recalled[v]);
        out[v] = fma(splat(by_query), load<Floats>(values + v * kLanes), out[v]);
      }
    };
    const float *key = state_keys_ + t * key_width_, *query = state_queries_ + t * key_width_;
    float* updates = panel + key_width_ * kDeltaColumns;
    for (i64 i = 0; i < key_width_; ++i) add(panel + i * kDeltaColumns, key[i], query[i]);
    for (i64 i = 0; i < t; ++i) add(updates + i * kDeltaColumns, key_matches_[t][i], query_matches_[t][i]);

    const Floats strength = sigmoid(splat(op_.strengths.row(row)[head_]));
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const i64 first = lesser(column + v * kLanes, value_width_), at = head_ * value_width_ + first;
      const int count = lesser<i64>(kLanes, value_width_ - first);
      const Floats update = strength * (load_some(op_.values.row(row) + at, count) - recalled[v]);
      store(updates + t * kDeltaColumns + v * kLanes, update);
      store_some(op_.out.row(row) + at, fma(splat(query_matches_[t][t]), update, out[v]), count);
    }
  }

  void fold(float* panel) const {
    const i64 rows = key_width_;
    const float *const keys = keys_, *const decays = total_decay_;
    for (float* column = panel; column < panel + kDeltaColumns; column += kLanes) {
      Floats updates[kDeltaChunk];
      UNROLL for (int t = 0; t < kDeltaChunk; ++t) updates[t] =
          load<Floats>(column + (rows + t) * kDeltaColumns);
      for (i64 i = 0; i < rows; ++i) {
        Floats sum = load<Floats>(column + i * kDeltaColumns) * decays[i];
        UNROLL for (int t = 0; t < kDeltaChunk; ++t) sum = fma(splat(keys[t * rows + i]), updates[t], sum);
        store(column + i * kDeltaColumns, sum);
      }
    }
  }

  const DeltaNet& op_;
  const i64 head_, key_width_, value_width_, key_column_;
  float* const state_;
  float* const decay_;
  float* const total_decay_;                     // G
  float* const keys_;                            // K
  float* const state_keys_;                      // each row's G k, which meets S
  float* const state_queries_;                   // and its G q
  float key_matches_[kDeltaChunk][kDeltaChunk];  // each row's K k, which meets U
  float query_matches_[kDeltaChunk][kDeltaChunk];
};

}  // namespace

void delta_net(const DeltaNet& op, const Context& context) {
  const i64 heads = op.strengths.width;
  context.for_tasks(op.state.table.rows * heads, [&](i64 task, Scratch scratch) {
    const i64 first = int_at(op.state.starts, task / heads), stop = int_at(op.state.starts, task / heads + 1);
    if (first == stop) return;
    Head head(op, first, task % heads, scratch);
    for (i64 row = first; row < stop;) row = head.take_chunk(row, stop);
  });
}

}  // namespace haloq::cpu::HALOQ_ISA
