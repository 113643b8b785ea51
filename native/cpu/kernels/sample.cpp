#include <algorithm>
#include <functional>

#include "cpu/kernels/kernels.h"
#include "sampling.h"

namespace haloq::cpu::HALOQ_ISA {
namespace {

using namespace sampling;

// Of the values whose rank is at least `floor`, as `peak` must be.
float total_of(const float* values, i64 count, float peak, float sharpness, u32 floor = kLowestRank) {
  Sum sum;
  for_vectors(count, [&](i64 i, int lanes) {
    const Floats value = load_some(values + i, lanes);
    const Words bits = Words(value + 0.0f), ranks = Ints(bits) < 0 ? ~bits : bits | 1u << 31;
    sum.part_for(i) +=
        (lane_numbers() < lanes) & (ranks >= floor) ? exp((value - peak) * sharpness) : Floats{};
  });
  return sum.total();
}

// With a sharpness of 0, only the peak.
Mass mass_of(const float* values, i64 count, float sharpness) {
  const float peak = largest(values, count);
  return {peak, sharpness > 0 && peak > -kInfinity ? total_of(values, count, peak, sharpness) : 0};
}

template <class Score>
u32 first_best(u32 count, const Score& score) {
  u32 best = 0;
  auto highest = score(0);
  for (u32 i = 1; i < count; ++i) {
    if (const auto own = score(i); own > highest) best = i, highest = own;
  }
  return best;
}

u32 kth_highest(u32* ranks, u32 count, u32 k) {
  if (count < k) return kLowestRank;
  std::nth_element(ranks, ranks + k - 1, ranks + count, std::greater<>());
  return greater(ranks[k - 1], kLowestRank);
}

class Row {
 public:
  Row(const Sample& op, i64 index, Scratch scratch)
      : settings_(*op.settings.row<SampleSettings>(index)),
        logits_(op.logits.row(index)),
        mask_(settings_.mask < 0 ? nullptr : op.masks.row<u32>(settings_.mask)),
        adjustments_(settings_.adjustments < 0 ? nullptr : op.adjustments.row<u32>(settings_.adjustments)),
        count_(blocks_of(settings_.vocabulary)),
        blocks_(scratch.take<Block>(count_)),
        ranks_(keeps_top_k(settings_) ? scratch.take<u32>(settings_.vocabulary) : nullptr) {}

  void sample(SampleResult& out) {
    if (adjustments_ && settings_.edited >= 0) adjustments_[settings_.edited] = settings_.edit;
    out.checksum = 0;
    out.token = kNotFinite;
    for (u32 block = 0; block < count_; ++block) {
      if (!summarise(block)) return;
      out.checksum += blocks_[block].checksum;
    }
    out.token = settings_.forced >= 0 ? settings_.forced : choose();
    if (out.token < 0 || settings_.alternatives < 0) return;
    const Mass model = join(&Block::model, 1);
    out.logprob = log_probability(logits_[out.token], model);
    out.masked_logprob = mask_ ? log_probability(logits_[out.token], join(&Block::allowed, 1)) : out.logprob;
    list_alternatives(out, model);
  }

 private:
  u32 size(u32 block) const { return lesser(kBlock, settings_.vocabulary - block * kBlock); }

  const float* masked(u32 block, const float* values) {
    if (!mask_) return values;
    for_vectors(size(block), [&](i64 i, int lanes) {
      const Words bits = (mask_[(block * kBlock + i) / 32] >> i % 32) - Words{};
      const Ints allowed = (bits >> Words(lane_numbers()) & 1) != 0;
      store(values_ + i, allowed ? load_some(values + i, lanes) : splat(-kInfinity));
    });
    return values_;
  }

  // Valid until the next call.
  const float* candidates(u32 block) {
    const float* logits = logits_ + block * kBlock;
    if (!adjustments_) return masked(block, logits);
    const float* words = reinterpret_cast<const float*>(adjustments_ + block * kBlock);
    for_vectors(size(block), [&](i64 i, int lanes) {
      const Words word = Words(load_some(words + i, lanes));
      const Floats x = load_some(logits + i, lanes);
      const Floats repeated = x > 0 ? x / settings_.repetition : x * settings_.repetition;
      const Floats adjusted = ((word & 1) != 0 ? repeated : x) + Floats(word & ~1u);
      store(values_ + i, lesser(greater(adjusted, splat(-kLargest)), splat(kLargest)));
    });
    return masked(block, values_);
  }

  // Returns whether the logits are finite.
  bool summarise(u32 index) {
    const float* logits = logits_ + index * kBlock;
    Words checksums{}, exponents{};
    for_vectors(size(index), [&](i64 i, int lanes) {
      const Words bits = Words(load_some(logits + i, lanes));
      checksums += bits * (2 * (Words(lane_numbers()) + u32(index * kBlock + i)) + 1);
      exponents = greater(exponents, bits & 0x7f800000);
    });
    if (largest(Floats(exponents)) == kInfinity) return false;
    Block& block = blocks_[index];
    block.checksum = 0;
    for (int lane = 0; lane < kLanes; ++lane) block.checksum += checksums[lane];
    if (settings_.forced < 0) block.candidates = mass_of(candidates(index), size(index), settings_.sharpness);
    if (settings_.alternatives >= 0) {
      block.model = mass_of(logits, size(index), 1);
      block.unlisted = rank(block.model.peak);
      if (mask_) block.allowed = mass_of(masked(index, logits), size(index), 1);
    }
    return true;
  }

  Mass join(Mass Block::* part, float sharpness) const {
    float peak = -kInfinity;
    double total = 0;
    for (u32 i = 0; i < count_; ++i) peak = greater(peak, (blocks_[i].*part).peak);
    for (u32 i = 0; i < count_; ++i) total += weight(blocks_[i].*part, peak, sharpness);
    return {peak, float(total)};
  }

  static float weight(Mass part, float peak, float sharpness) {
    return part.total > 0 ? part.total * exp((part.peak - peak) * sharpness) : 0;
  }

  // Leaves the candidates from this rank up, and returns their weight.
  float keep_from(u32 floor) {
    floor_ = floor;
    for (u32 i = 0; i < count_; ++i) {
      Mass& mass = blocks_[i].candidates;
      mass.total = rank(mass.peak) < floor
                       ? 0
                       : total_of(candidates(i), size(i), mass.peak, settings_.sharpness, floor);
    }
    return join(&Block::candidates, settings_.sharpness).total;
  }

  u32 top_k_floor() {
    for (u32 i = 0; i < count_; ++i) ranks_[i] = rank(blocks_[i].candidates.peak);
    // k blocks reach this, so nothing below it can be among the highest.
    const u32 least = kth_highest(ranks_, count_, settings_.top_k);
    u32 found = 0;
    for (u32 block = 0; block < count_; ++block) {
      if (rank(blocks_[block].candidates.peak) < least) continue;
      const float* values = candidates(block);
      for (u32 i = 0; i < size(block); ++i) found += (ranks_[found] = rank(values[i])) >= least;
    }
    return kth_highest(ranks_, found, settings_.top_k);
  }

  i32 choose() {
    const float sharpness = settings_.sharpness;
    auto [peak, all] = join(&Block::candidates, sharpness);
    if (peak == -kInfinity) return kNothingAllowed;
    if (sharpness == 0) {
      const u32 block = first_best(count_, [&](u32 i) { return blocks_[i].candidates.peak; });
      const float* values = candidates(block);
      return block * kBlock + first_best(size(block), [&](u32 i) { return values[i]; });
    }
    if (keeps_top_k(settings_)) all = keep_from(top_k_floor());
    if (const u32 least = rank(peak - settings_.widest_gap); least > floor_) keep_from(least);
    for (u32 round = 0;; ++round) {
      const auto [token, value] = draw(Race(settings_, round), peak);
      if (settings_.top_p >= 1 || within_top_p(settings_, keep_from(rank(value) + 1), all)) return token;
    }
  }

  std::pair<u32, float> draw(const Race& race, float peak) {
    const float sharpness = settings_.sharpness;
    const u32 block = first_best(count_, [&](u32 i) {
      const float own = weight(blocks_[i].candidates, peak, sharpness);
      return own > 0 ? race.block_speed(i, own) : 0;
    });
    const float* values = candidates(block);
    const u32 place = first_best(size(block), [&](u32 i) {
      if (rank(values[i]) < floor_) return 0.0f;
      return race.token_speed(block * kBlock + i,
                              exp((values[i] - blocks_[block].candidates.peak) * sharpness));
    });
    return {block * kBlock + place, values[place]};
  }

  void list_alternatives(SampleResult& out, Mass model) {
    u32 last_rank = ~0u, last = 0;
    const auto unlisted = [&](u32 token) {
      const u32 own = rank(logits_[token]);
      return own < last_rank || (own == last_rank && token > last) ? own : 0;
    };
    for (i32 place = 0; place < settings_.alternatives; ++place) {
      const u32 block = first_best(count_, [&](u32 i) { return blocks_[i].unlisted; }),
                first = block * kBlock;
      const auto best = [&] {
        return first + first_best(size(block), [&](u32 i) { return unlisted(first + i); });
      };
      last = best();
      last_rank = rank(logits_[last]);
      out.alternatives[place] = {i32(last), log_probability(logits_[last], model)};
      blocks_[block].unlisted = unlisted(best());
    }
  }

  const SampleSettings settings_;
  const float* const logits_;
  const u32* const mask_;
  u32* const adjustments_;
  const u32 count_;
  Block* const blocks_;
  u32* const ranks_;
  u32 floor_ = kLowestRank;
  float values_[kBlock];
};

}  // namespace

void sample(const Sample& op, const Context& context) {
  context.for_tasks(op.logits.rows, [&](i64 row, Scratch scratch) {
    if (op.settings.row<SampleSettings>(row)->vocabulary == 0) return;
    Row(op, row, scratch).sample(*op.results.row<SampleResult>(row));
  });
}

}  // namespace haloq::cpu::HALOQ_ISA
