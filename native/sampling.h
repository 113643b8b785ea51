// The arithmetic of `Sample` that all back ends share. Free of library headers, so GPU kernels can include
// it.
//
// Nothing is sorted. A row is summed in blocks, and a draw is a race among the blocks and then among the
// winner's tokens: each runs for an exponential time divided by its weight. A token is within top_p if the
// likelier ones sum to less. If the drawn one is not, only those can be, so the race is run again among them.
#pragma once

#include "operations.h"

namespace haloq::sampling {

constexpr u32 kBlock = 256;  // tokens

// exp(peak) * total is a sum of exponentials. Of nothing, the peak is minus infinity and the total 0.
struct Mass {
  float peak;
  float total;
};

struct Block {
  Mass candidates;  // adjusted, masked and at the row's temperature
  Mass model;       // its peak is infinite if a logit is not finite
  Mass allowed;     // the model's, masked
  u32 checksum;
  u32 unlisted;  // the rank of the best logit that is not yet among the alternatives
};

constexpr u32 blocks_of(u32 tokens) { return (tokens + kBlock - 1) / kBlock; }

// Orders as the values do, and is above 0.
constexpr u32 rank(float value) {
  const u32 bits = __builtin_bit_cast(u32, value + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

constexpr float kLargest = 0x1.fffffep127f;
constexpr u32 kLowestRank = rank(-kLargest);  // masked tokens lie below it

// For a positive, normal x. Unlike a library's, it is the same everywhere.
constexpr float logarithm(float x) {
  const i32 bits = __builtin_bit_cast(i32, x), power = (bits - 0x3f3504f3) >> 23;
  const float near_one = __builtin_bit_cast(float, bits - power * (1 << 23));
  const float s = (near_one - 1) / (near_one + 1), q = s * s;
  return power * 0.693147181f + 2 * s * (1 + q * (1 / 3.f + q * (1 / 5.f + q * (1 / 7.f + q * (1 / 9.f)))));
}

constexpr float log_probability(float logit, Mass all) { return logit - all.peak - logarithm(all.total); }

// One round of one draw.
class Race {
 public:
  constexpr Race(const SampleSettings& row, u32 round)
      : first_(mix(mix(row.key[0] + round) ^ row.position)),
        second_(mix(mix(row.key[1] + row.position) ^ round)) {}

  // The fastest wins. A weight of 0 never does.
  constexpr float token_speed(u32 token, float weight) const {
    const u32 bits = mix(mix(first_ ^ token) + second_);
    return weight / -logarithm(float(bits >> 8 | 1) * 0x1p-24f);
  }
  constexpr float block_speed(u32 block, float weight) const { return token_speed(~block, weight); }

 private:
  static constexpr u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
  }

  u32 first_, second_;
};

constexpr bool keeps_top_k(const SampleSettings& row) { return row.top_k > 0 && row.top_k < row.vocabulary; }

// Whether a token stays, given the weight of the likelier ones and of all.
constexpr bool within_top_p(const SampleSettings& row, float likelier, float all) {
  return !(likelier > 0 && likelier >= row.top_p * all);
}

}  // namespace haloq::sampling
