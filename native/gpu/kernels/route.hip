// The router.
#include "best.h"

namespace haloq::gpu {

// Grid: rows.
KERNEL(route) {
  const u32 experts = op.logits.width, used = op.ids.width;
  const float* logits = op.logits.row(grid_x());
  i32* ids = op.ids.row<i32>(grid_x());
  float largest = -kInfinity;
  if (op.scoring == Scoring::Softmax) {
    for (u32 i = thread(); i < experts; i += 256) largest = max(largest, logits[i]);
    largest = workgroup_max(largest);
  }
  const auto score = [&](u32 i) {
    if (op.scoring == Scoring::Sigmoid) return sigmoid(logits[i]);
    return op.scoring == Scoring::Softmax ? exp(logits[i] - largest) : sqrt(softplus(logits[i]));
  };
  if (op.choose) {
    const i32 bias_row = op.bias_rows ? *op.bias_rows.row<i32>(grid_x()) : 0;
    const auto rank = [&](u32 i) { return rank_of(score(i) + (op.biases ? op.biases.row(bias_row)[i] : 0)); };
    write_best(ids, used, experts, rank, [](u32 i) { return i; });
    barrier();
  }
  for (u32 choice = thread(); choice < used; choice += 256) {
    float total = 0;
    for (u32 i = 0; i < used; ++i) total += score(ids[i]);
    op.weights.row(grid_x())[choice] = op.factor * score(ids[choice]) / (total + 1e-20f);
  }
}

// Grid: experts. Each thread takes one stretch of the pairs: first it counts, and then it knows where to
// write.
KERNEL(group_pairs) {
  const u32 used = op.ids.width, tokens = op.ids.rows, stretch = (tokens + 255) / 256, expert = grid_x();
  const u32 first = min(thread() * stretch, tokens), end = min(first + stretch, tokens);
  const auto for_pairs = [&](auto use) {
    for (u32 token = first; token < end; ++token) {
      for (u32 choice = 0; choice < used; ++choice) use(token, choice, op.ids.row<u32>(token)[choice]);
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
