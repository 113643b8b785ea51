// The router.
#include "best.h"

namespace haloq::gpu {

// Takes the best that is left, so many times over, and lists those. A lane looks only at its own ranks.
template <class Rank>
static DEVICE void choose_experts(i32* ids, u32 used, u32 experts, Rank rank) {
  u32* ranks = shared<u32[kMostExperts]>();
  u32 best = 0, best_id = 0;
  const auto offer = [&](u32 id, u32 own) {
    if (own > best) best = own, best_id = id;
  };
  for (u32 i = lane(); i < experts; i += 32) offer(i, ranks[i] = rank(i));
  for (u32 choice = 0; choice < used; ++choice) {
    const u32 top = wave_max(best);
    const u32 id = ~wave_max(best == top ? ~best_id : 0);
    if (id % 32 != lane()) continue;
    ranks[id] = best = 0;
    for (u32 i = lane(); i < experts; i += 32) offer(i, ranks[i]);
  }
  for (u32 first = 0; first < experts; first += 32) {
    const bool taken = first + lane() < experts && ranks[first + lane()] == 0;
    const u32 takers = ballot(taken);
    if (taken) ids[__builtin_popcount(takers & ((1u << lane()) - 1))] = first + lane();
    ids += __builtin_popcount(takers);
  }
}

// Grid: rows, each of which has one wave.
KERNEL(route) {
  const u32 experts = op.logits.width, used = op.ids.width;
  const float* logits = op.logits.row(grid_x());
  i32* ids = op.ids.row<i32>(grid_x());
  float largest = -kInfinity;
  if (op.scoring == Scoring::Softmax) {
    for (u32 i = lane(); i < experts; i += 32) largest = max(largest, logits[i]);
    largest = reduce_wave(largest, [](float a, float b) { return max(a, b); });
  }
  const auto score = [&](u32 i) {
    if (op.scoring == Scoring::Sigmoid) return sigmoid(logits[i]);
    return op.scoring == Scoring::Softmax ? exp(logits[i] - largest) : sqrt(softplus(logits[i]));
  };
  if (op.choose) {
    const i32 bias_row = op.bias_rows ? *op.bias_rows.row<i32>(grid_x()) : 0;
    choose_experts(ids, used, experts,
                   [&](u32 i) { return rank_of(score(i) + (op.biases ? op.biases.row(bias_row)[i] : 0)); });
    barrier();
  }
  float total = 0;
  for (u32 choice = lane(); choice < used; choice += 32) total += score(ids[choice]);
  total = wave_sum(total) + 1e-20f;
  for (u32 choice = lane(); choice < used; choice += 32)
    op.weights.row(grid_x())[choice] = op.factor * score(ids[choice]) / total;
}

// Grid: experts. Each thread takes one stretch of the pairs: first it counts, and then it knows where to
// write.
KERNEL(group_pairs) {
  const u32 used = op.ids.width, tokens = op.ids.rows, stretch = (tokens + 255) / 256, expert = grid_x();
  const u32 first = min(thread() * stretch, tokens), end = min(first + stretch, tokens);
  const auto for_pairs = [&](auto use) {
    for (u32 token = first; token < end; ++token) {
      for (u32 choice = 0; choice < used; choice += 8) {
        u32 ids[8];
        UNROLL for (u32 i = 0; i < 8; ++i) ids[i] = op.ids.row<u32>(token)[min(choice + i, used - 1)];
        UNROLL for (u32 i = 0; i < 8; ++i) use(token, choice + i, choice + i < used ? ids[i] : ~0u);
      }
    }
  };
  u32 earlier = 0, own = 0;
  for_pairs([&](u32, u32, u32 id) { earlier += id < expert, own += id == expert; });
  const u32 start = count_in_order(earlier).total;
  const Counted counted = count_in_order(own);
  if (thread() == 0) {
    op.starts.row<u32>(0)[expert + 1] = start + counted.total;
    if (expert == 0) op.starts.row<u32>(0)[0] = 0;
    if (op.tally && counted.total)
      op.tally.row<u32>(0)[expert] += counted.total, op.tally.row<u32>(1)[expert] += 1;
  }
  if (own == 0) return;
  u32 place = start + counted.before;
  for_pairs([&](u32 token, u32 choice, u32 id) {
    if (id != expert) return;
    *op.pairs.row<u32>(place) = token * used + choice;
    op.places.row<u32>(token)[choice] = place++;
  });
}

}  // namespace haloq::gpu
