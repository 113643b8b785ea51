// Sampling, as sampling.h describes it. Many workgroups sum up a row's blocks, and then one draws from the
// sums, going back only to the blocks that can still matter.
#include "../../sampling.h"
#include "common.h"

namespace haloq::gpu {
namespace drawing {

using namespace sampling;

constexpr u32 kThreads = kernel::sample_draw.threads, kWaves = kThreads / 32, kLaneTokens = kBlock / 32;
static_assert(kWaves == 32, "one wave joins the results of all");

struct Row {
  SampleSettings settings;
  const float* logits;
  const u32* mask;
  u32* adjustments;
  Block* blocks;
  u32 count;  // of blocks

  DEVICE Row(const SampleBlocks& op, u32 index)
      : settings(*op.sample.settings.row<SampleSettings>(index)),
        logits(op.sample.logits.row(index)),
        mask(op.sample.masks.row<u32>(max(settings.mask, 0))),
        adjustments(op.sample.adjustments.row<u32>(max(settings.adjustments, 0))),
        blocks(op.blocks.row<Block>(index)),
        count(blocks_of(settings.vocabulary)) {}

  // These take any token, and load without a branch so that a lane's loads overlap.
  DEVICE u32 inside(u32 token) const { return min(token, settings.vocabulary - 1); }

  DEVICE float logit(u32 token) const {
    const float x = logits[inside(token)];
    return token < settings.vocabulary ? x : -kInfinity;
  }

  // The values of N tokens that lie 32 apart.
  template <u32 N>
  DEVICE void apply_mask(float (&x)[N], u32 first) const {
    if (settings.mask < 0) return;
    UNROLL for (u32 i = 0; i < N; ++i) {
      x[i] = mask[inside(first + 32 * i) / 32] >> first % 32 & 1 ? x[i] : -kInfinity;
    }
  }

  template <u32 N>
  DEVICE void load_candidates(float (&x)[N], u32 first) const {
    UNROLL for (u32 i = 0; i < N; ++i) x[i] = logit(first + 32 * i);
    if (settings.adjustments >= 0) {
      UNROLL for (u32 i = 0; i < N; ++i) {
        const u32 token = first + 32 * i, word = token < settings.vocabulary ? adjustments[token] : 0;
        const float repeated = x[i] > 0 ? x[i] / settings.repetition : x[i] * settings.repetition;
        const float adjusted = clamp((word & 1 ? repeated : x[i]) + float_of(word & ~1u), kLargest);
        x[i] = token < settings.vocabulary ? adjusted : -kInfinity;
      }
    }
    apply_mask(x, first);
  }

  DEVICE float candidate(u32 token) const {
    float x[1];
    load_candidates(x, token);
    return x[0];
  }
};

using LaneValues = float[kLaneTokens];

DEVICE float weight(float value, float peak, float sharpness) {
  return fast_exp2((value - peak) * (sharpness * 1.44269504f));
}
DEVICE float weight(Mass part, float peak, float sharpness) {
  return part.total > 0 ? part.total * weight(part.peak, peak, sharpness) : 0;
}

// ---- A wave and one block

DEVICE float total_of(const LaneValues& x, float peak, float sharpness, u32 floor = kLowestRank) {
  float total = 0;
  UNROLL for (float value : x) total += rank(value) >= floor ? weight(value, peak, sharpness) : 0;
  return wave_sum(total);
}

// With a sharpness of 0, only the peak.
DEVICE Mass mass_of(const LaneValues& x, float sharpness) {
  float peak = -kInfinity;
  UNROLL for (float value : x) peak = max(peak, value);
  peak = reduce_wave(peak, [](float a, float b) { return max(a, b); });
  return {peak, sharpness > 0 ? total_of(x, peak, sharpness) : 0};
}

struct Best {
  u32 rank = 0;
  u32 index = ~0u;

  // Indices must come in rising order.
  DEVICE void offer(u32 own_rank, u32 own_index) {
    if (own_rank > rank) rank = own_rank, index = own_index;
  }
};

// Ties go to the lower index.
DEVICE Best best_of_wave(Best own) {
  const u32 top = reduce_wave(own.rank, [](u32 a, u32 b) { return max(a, b); });
  return {top, reduce_wave(own.rank == top ? own.index : ~0u, [](u32 a, u32 b) { return min(a, b); })};
}

// ---- The workgroup and all blocks. Every thread gets each result.

template <class T, class Combine>
DEVICE T reduce_all(T x, Combine combine) {
  auto& of_wave = shared<T[kWaves]>();
  x = reduce_wave(x, combine);
  if (lane() == 0) of_wave[wave()] = x;
  barrier();
  x = of_wave[lane()];
  barrier();
  return reduce_wave(x, combine);
}

template <class Rank>
DEVICE u32 first_best(u32 count, Rank rank_at) {
  Best best;
  ROLLED for (u32 i = thread(); i < count; i += kThreads) best.offer(rank_at(i), i);
  const u32 top = reduce_all(best.rank, [](u32 a, u32 b) { return max(a, b); });
  return same_in_wave(
      reduce_all(best.rank == top ? best.index : ~0u, [](u32 a, u32 b) { return min(a, b); }));
}

DEVICE float peak_of(const Row& row, Mass Block::* part) {
  float peak = -kInfinity;
  ROLLED for (u32 i = thread(); i < row.count; i += kThreads) peak = max(peak, (row.blocks[i].*part).peak);
  return reduce_all(peak, [](float a, float b) { return max(a, b); });
}

DEVICE float total_of(const Row& row, Mass Block::* part, float peak, float sharpness) {
  float total = 0;
  ROLLED for (u32 i = thread(); i < row.count; i += kThreads) {
    total += weight(row.blocks[i].*part, peak, sharpness);
  }
  return reduce_all(total, [](float a, float b) { return a + b; });
}

// Deals the blocks that reach `floor` out to the waves, and calls visit(block, its candidates).
template <class Visit>
DEVICE void for_blocks_from(const Row& row, u32 floor, Visit visit) {
  ROLLED for (u32 first = wave(); first < row.count; first += kThreads) {
    const u32 own = first + lane() * kWaves;
    u32 reaching = ballot(own < row.count && rank(row.blocks[own].candidates.peak) >= floor);
    ROLLED for (; reaching; reaching &= reaching - 1) {
      const u32 block = first + __builtin_ctz(reaching) * kWaves;
      LaneValues x;
      row.load_candidates(x, block * kBlock + lane());
      visit(block, x);
    }
  }
}

// Leaves the candidates from this rank up, and returns their weight.
DEVICE float keep_from(const Row& row, u32 floor, float peak) {
  const float sharpness = row.settings.sharpness;
  ROLLED for (u32 i = thread(); i < row.count; i += kThreads) {
    if (rank(row.blocks[i].candidates.peak) < floor) row.blocks[i].candidates.total = 0;
  }
  for_blocks_from(row, floor, [&](u32 block, const LaneValues& x) {
    const float total = total_of(x, row.blocks[block].candidates.peak, sharpness, floor);
    if (lane() == 0) row.blocks[block].candidates.total = total;
  });
  barrier();
  return total_of(row, &Block::candidates, peak, sharpness);
}

struct Digits {
  u32 counts[256];
  u32 of_wave[8];
  u32 found, wanted;
};

// By radix selection among the ranks that for_each(count) counts. kLowestRank if there are fewer than k.
template <class ForEach>
DEVICE u32 kth_highest(u32 k, ForEach for_each) {
  Digits& digits = shared<Digits>();
  u32 found = 0;
  ROLLED for (i32 shift = 24; shift >= 0; shift -= 8) {
    if (thread() < 256) digits.counts[thread()] = 0;
    barrier();
    if (thread() == 0) digits.found = found, digits.wanted = k;
    for_each([&](u32 own) {
      if (const u32 digit = (own ^ found) >> shift; digit < 256) increment(digits.counts[digit]);
    });
    barrier();
    const u32 own = digits.counts[thread() % 256], in_wave = wave_sum(own);
    if (thread() < 256 && lane() == 0) digits.of_wave[wave()] = in_wave;
    barrier();
    if (thread() < 256 && own > 0) {
      u32 above = 0;
      ROLLED for (u32 i = wave() + 1; i < 8; ++i) above += digits.of_wave[i];
      ROLLED for (u32 i = thread() + 1; above < k && i % 32; ++i) above += digits.counts[i];
      if (above < k && k <= above + own) digits.found = found | thread() << shift, digits.wanted = k - above;
    }
    barrier();
    found = digits.found, k = digits.wanted;
  }
  return max(found, kLowestRank);
}

DEVICE u32 top_k_floor(const Row& row) {
  // k blocks reach this, so nothing below it can be among the highest.
  const u32 least = kth_highest(row.settings.top_k, [&](auto count) {
    ROLLED for (u32 i = thread(); i < row.count; i += kThreads) count(rank(row.blocks[i].candidates.peak));
  });
  return kth_highest(row.settings.top_k, [&](auto count) {
    for_blocks_from(row, least, [&](u32, const LaneValues& x) {
      UNROLL for (float value : x) {
        if (rank(value) >= least) count(rank(value));
      }
    });
  });
}

// A greedy row's race goes to the highest value.
DEVICE u32 draw(const Row& row, const Race& race, u32 floor, float peak) {
  const float sharpness = row.settings.sharpness;
  const u32 block = first_best(row.count, [&](u32 i) {
    const Mass mass = row.blocks[i].candidates;
    return rank(sharpness > 0 ? race.block_speed(i, weight(mass, peak, sharpness)) : mass.peak);
  });
  const u32 first = block * kBlock;
  const float block_peak = row.blocks[block].candidates.peak;
  return first + first_best(kBlock, [&](u32 i) {
           const float value = row.candidate(first + i);
           if (rank(value) < floor) return 0u;
           return rank(sharpness > 0 ? race.token_speed(first + i, weight(value, block_peak, sharpness))
                                     : value);
         });
}

DEVICE i32 choose(const Row& row) {
  const SampleSettings& settings = row.settings;
  const float peak = peak_of(row, &Block::candidates);
  if (peak == -kInfinity) return kNothingAllowed;
  const bool random = settings.sharpness > 0, nucleus = random && settings.top_p < 1;
  u32 floor = kLowestRank;
  float all = 0;
  if (random && keeps_top_k(settings)) {
    all = keep_from(row, floor = top_k_floor(row), peak);
  } else if (nucleus) {
    all = total_of(row, &Block::candidates, peak, settings.sharpness);
  }
  if (const u32 least = rank(peak - settings.widest_gap); random && least > floor) {
    keep_from(row, floor = least, peak);
  }
  ROLLED for (u32 round = 0;; ++round) {
    const u32 token = draw(row, Race(settings, round), floor, peak);
    if (!nucleus) return token;
    floor = rank(row.candidate(token)) + 1;
    if (within_top_p(settings, keep_from(row, floor, peak), all)) return token;
  }
}

// For one wave. A lane alone reads and writes `unlisted` of every 32nd block.
DEVICE void list_alternatives(const Row& row, Mass model, SampleResult& out) {
  Best last{~0u, 0};
  ROLLED for (i32 place = 0; place < row.settings.alternatives; ++place) {
    Best of_lane;
    for (u32 i = lane(); i < row.count; i += 32) of_lane.offer(row.blocks[i].unlisted, i);
    const u32 block = best_of_wave(of_lane).index, first = block * kBlock + lane();
    u32 ranks[kLaneTokens];
    UNROLL for (u32 i = 0; i < kLaneTokens; ++i) ranks[i] = rank(row.logit(first + 32 * i));
    const auto next = [&] {
      Best best;
      UNROLL for (u32 i = 0; i < kLaneTokens; ++i) {
        const u32 token = first + 32 * i;
        best.offer(ranks[i] < last.rank || (ranks[i] == last.rank && token > last.index) ? ranks[i] : 0,
                   token);
      }
      return best_of_wave(best);
    };
    last = next();
    const u32 unlisted = next().rank;
    if (lane() == block % 32) {
      row.blocks[block].unlisted = unlisted;
      out.alternatives[place] = {i32(last.index), log_probability(row.logit(last.index), model)};
    }
  }
}

}  // namespace drawing

// Grid: blocks, one for each wave; rows.
KERNEL(sample_summarise) {
  using namespace drawing;
  const Row row(op, grid_y());
  const SampleSettings& settings = row.settings;
  const u32 index = grid_x() * (kernel::sample_summarise.threads / 32) + wave(),
            first = index * kBlock + lane();
  if (index >= row.count) return;
  // By the one lane that reads it here.
  if (settings.adjustments >= 0 && u32(settings.edited) / kBlock == index &&
      settings.edited % 32 == i32(lane())) {
    row.adjustments[settings.edited] = settings.edit;
  }
  Block block{};
  LaneValues x;
  bool finite = true;
  UNROLL for (u32 i = 0; i < kLaneTokens; ++i) {
    const u32 token = first + 32 * i, bits = bits_of(x[i] = row.logit(token));
    block.checksum += token < settings.vocabulary ? bits * (2 * token + 1) : 0;
    finite &= token >= settings.vocabulary || (bits & 0x7f800000) != 0x7f800000;
  }
  block.checksum = wave_sum(block.checksum);
  if (settings.alternatives >= 0) {
    block.allowed = block.model = mass_of(x, 1);
    block.unlisted = rank(block.model.peak);
    row.apply_mask(x, first);
    if (settings.mask >= 0) block.allowed = mass_of(x, 1);
  }
  if (ballot(!finite)) block.model.peak = kInfinity;
  if (settings.forced < 0) {
    row.load_candidates(x, first);
    block.candidates = mass_of(x, settings.sharpness);
  }
  if (lane() == 0) row.blocks[index] = block;
}

// Grid: rows; the token, then the alternatives.
KERNEL(sample_draw) {
  using namespace drawing;
  const Row row(op, grid_x());
  const SampleSettings& settings = row.settings;
  SampleResult& out = *op.sample.results.row<SampleResult>(grid_x());
  if (row.count == 0 || (grid_y() == 1 && settings.alternatives <= 0)) return;
  Mass model{peak_of(row, &Block::model), 1};
  if (model.peak == kInfinity) {
    if (grid_y() == 0 && thread() == 0) out.token = kNotFinite;
    return;
  }
  if (settings.alternatives >= 0) model.total = total_of(row, &Block::model, model.peak, 1);
  if (grid_y() == 1) {
    if (wave() == 0) list_alternatives(row, model, out);
    return;
  }
  u32 checksum = 0;
  ROLLED for (u32 i = thread(); i < row.count; i += kThreads) checksum += row.blocks[i].checksum;
  checksum = reduce_all(checksum, [](u32 a, u32 b) { return a + b; });
  const i32 token = settings.forced >= 0 ? settings.forced : choose(row);
  if (thread() == 0) out.token = token, out.checksum = checksum;
  if (token < 0 || settings.alternatives < 0) return;
  Mass allowed = model;
  if (settings.mask >= 0) {
    allowed.peak = peak_of(row, &Block::allowed);
    allowed.total = total_of(row, &Block::allowed, allowed.peak, 1);
  }
  if (thread() == 0) {
    out.logprob = log_probability(row.logits[token], model);
    out.masked_logprob = log_probability(row.logits[token], allowed);
  }
}

}  // namespace haloq::gpu
