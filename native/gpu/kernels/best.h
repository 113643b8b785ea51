// The best few of many scores, by radix selection. For workgroups of 256.
#pragma once

#include "common.h"

namespace haloq::gpu {

// A rank orders as its score does. Zero is kept for what may not be chosen.
DEVICE u32 rank_of(float score) {
  const u32 bits = bits_of(score + 0.f);
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

struct Threshold {
  u32 rank;
  u32 ties;  // how many of that rank are taken
};

// For top < count.
template <u32 at_once, class Rank>
DEVICE Threshold find_threshold(u32 count, u32 top, Rank rank) {
  struct Counts {
    u32 of_digit[256];
    Threshold found;
  };
  Counts& counts = shared<Counts>();
  Threshold threshold{0, top};
  ROLLED for (i32 shift = 24; shift >= 0; shift -= 8) {
    counts.of_digit[thread()] = 0;
    barrier();
    for_row<at_once>(count, rank, [&](u32, u32 own) {
      const u32 digit = (own ^ threshold.rank) >> shift;
      if (digit < 256) increment(counts.of_digit[digit]);
    });
    barrier();
    const u32 digit = 255 - thread(), own = counts.of_digit[digit], above = count_in_order(own).before;
    if (above < threshold.ties && threshold.ties <= above + own) {
      counts.found = {threshold.rank | digit << shift, threshold.ties - above};
    }
    barrier();
    threshold = counts.found;
  }
  return threshold;
}

// Writes name(i) for the `top` best of i < count in ascending order, then -1. Ties go to the lower i.
// A thread reads `at_once` ranks before it uses the first.
template <u32 at_once = 1, class Rank, class Name>
DEVICE void write_best(i32* out, u32 top, u32 count, Rank rank, Name name) {
  Threshold threshold{0, 0};
  if (top < count) threshold = find_threshold<at_once>(count, top, rank);
  if (threshold.rank == 0) threshold.ties = 0;

  // Each wave takes one stretch: first it counts, and then it knows where to write.
  auto& of_wave = shared<u32x2[8]>();
  const u32 stretch = (count + 255) / 256 * 32, start = wave() * stretch, end = min(start + stretch, count);
  u32 better = 0, tied = 0, all_better = 0, all_tied = 0;
  const auto for_stretch = [&](auto use) {
    for (u32 first = start; first < end; first += 32 * at_once) {
      u32 ranks[at_once];
      UNROLL for (u32 j = 0; j < at_once; ++j) ranks[j] = rank(min(first + 32 * j + lane(), end - 1));
      UNROLL for (u32 j = 0; j < at_once; ++j) {
        const u32 i = first + 32 * j + lane();
        use(i, i < end ? ranks[j] : 0);
      }
    }
  };
  for_stretch([&](u32, u32 own) {
    better += own > threshold.rank;
    tied += own == threshold.rank;
  });
  of_wave[wave()] = u32x2{wave_sum(better), wave_sum(tied)};
  barrier();
  UNROLL for (u32 i = 0; i < 8; ++i) {
    if (i == wave()) better = all_better, tied = all_tied;
    all_better += of_wave[i][0];
    all_tied += of_wave[i][1];
  }
  const u32 earlier_lanes = (1u << lane()) - 1;
  for_stretch([&](u32 i, u32 own) {
    const u32 are_better = ballot(own > threshold.rank), are_tied = ballot(own == threshold.rank);
    const u32 tied_before = tied + __builtin_popcount(are_tied & earlier_lanes);
    if (own > threshold.rank || (own == threshold.rank && tied_before < threshold.ties)) {
      out[better + __builtin_popcount(are_better & earlier_lanes) + min(tied_before, threshold.ties)] =
          name(i);
    }
    better += __builtin_popcount(are_better);
    tied += __builtin_popcount(are_tied);
  });
  for (u32 i = all_better + min(all_tied, threshold.ties) + thread(); i < top; i += 256) out[i] = -1;
}

}  // namespace haloq::gpu
