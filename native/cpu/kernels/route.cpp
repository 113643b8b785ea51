#include <cmath>

#include "cpu/kernels/kernels.h"

namespace haloq::cpu::HALOQ_ISA {
namespace {

void score(float* scores, const float* logits, i64 experts, Scoring scoring) {
  if (scoring == Scoring::Sigmoid) {
    return for_vectors(experts, [&](i64 i, int count) {
      store_some(scores + i, sigmoid(load_some(logits + i, count)), count);
    });
  }
  const float shift = scoring == Scoring::Softmax ? largest(logits, experts) : 0;
  for_vectors(experts, [&](i64 i, int count) {
    store_some(scores + i, exp(load_some(logits + i, count) - shift), count);
  });
  if (scoring == Scoring::Softmax) return;
  for (i64 i = 0; i < experts; ++i) {
    scores[i] =
        __builtin_sqrtf(logits[i] > 20 ? logits[i] : static_cast<float>(std::log1p(double{scores[i]})));
  }
}

// Always gives `used` different experts, whatever the ranks hold.
void choose(i32* ids, i64 used, float* ranks, i64 experts) {
  for (i64 i = 0; i < experts; ++i) ranks[i] = ranks[i] > -3e38f ? ranks[i] : -3e38f;
  for (i64 chosen = 0; chosen < used; ++chosen) {
    const float peak = largest(ranks, experts);
    i32 best = 0;
    while (ranks[best] != peak) ++best;
    ranks[best] = -kInfinity;
    i64 place = chosen;
    for (; place > 0 && ids[place - 1] > best; --place) ids[place] = ids[place - 1];
    ids[place] = best;
  }
}

}  // namespace

void route(const Route& op, const Context& context) {
  constexpr i64 kTaskRows = 16;
  const i64 experts = op.logits.width, used = op.ids.width;
  context.for_tasks(ceil_div(op.logits.rows, kTaskRows), [&](i64 task, Scratch scratch) {
    float *scores = scratch.take<float>(experts), *ranks = scratch.take<float>(experts);
    for (i64 row = task * kTaskRows; row < lesser((task + 1) * kTaskRows, op.logits.rows); ++row) {
      i32* ids = op.ids.row<i32>(row);
      score(scores, op.logits.row(row), experts, op.scoring);
      if (op.choose) {
        const float* bias =
            op.biases ? op.biases.row(op.bias_rows ? *op.bias_rows.row<i32>(row) : 0) : nullptr;
        for (i64 i = 0; i < experts; ++i) ranks[i] = bias ? scores[i] + bias[i] : scores[i];
        choose(ids, used, ranks, experts);
      }
      float sum = 0;
      for (i64 i = 0; i < used; ++i) sum += scores[ids[i]];
      for (i64 i = 0; i < used; ++i) op.weights.row(row)[i] = scores[ids[i]] / (sum + 1e-20f) * op.factor;
    }
  });
}

void group_pairs(const GroupPairs& op, const Context& context) {
  const i64 experts = op.starts.width - 1, used = op.ids.width;
  i32 *const starts = op.starts.row<i32>(0), *const next = context.shared().take<i32>(experts);
  const auto expert_of = [&](i64 pair) { return op.ids.row<i32>(pair / used)[pair % used]; };
  std::memset(starts, 0, (experts + 1) * sizeof(i32));
  for (i64 pair = 0; pair < op.pairs.rows; ++pair) ++starts[expert_of(pair) + 1];
  for (i64 expert = 0; expert < experts; ++expert) {
    if (const i32 count = starts[expert + 1]; count && op.tally) {
      op.tally.row<i32>(0)[expert] += count;
      op.tally.row<i32>(1)[expert] += 1;
    }
    starts[expert + 1] += next[expert] = starts[expert];
  }
  for (i64 pair = 0; pair < op.pairs.rows; ++pair) {
    const i32 place = op.places.row<i32>(pair / used)[pair % used] = next[expert_of(pair)]++;
    *op.pairs.row<i32>(place) = pair;
  }
}

}  // namespace haloq::cpu::HALOQ_ISA
