// Turns a row into the input of a product.
#pragma once

#include <fragments.h>

namespace haloq::gpu {

// A source of values. `fetch` only loads two neighbours, and needs them aligned.
struct PlainRow {
  const float* x;

  DEVICE bool is_aligned() const { return reinterpret_cast<u64>(x) % 8 == 0; }
  DEVICE float at(u32 i) const { return x[i]; }
  DEVICE u32x2 fetch(u32 first) const { return load_at<u32x2, 8>(x + first); }
  DEVICE Two values(u32x2 fetched) const { return {float_of(fetched[0]), float_of(fetched[1])}; }
};

// A thread makes eight values at a time, and holds so many turns while the largest is found. What lies beyond
// those is read twice.
template <u32 turns, class Row>
DEVICE void stage(const Stage& op, u32 part, const Row& source) {
  const u32 width = op.x.width, row = part * u32(op.x.rows) + grid_x(), words = u32(op.out.width) / 2;
  if (op.out.type == Type::F32) {
    for (u32 i = thread(); i < width; i += 256) op.out.row(row)[i] = source.at(i);
    return;
  }
  const u32 held_words = source.is_aligned() ? min(words, 1024 * turns) : 0;
  const auto column = [&](u32 turn, u32 i) {
    return 2048 * turn + 2 * staged_source(4 * thread() + i, op.narrow);
  };
  decltype(source.fetch(0)) fetched[turns][4] = {};
  UNROLL for (u32 turn = 0; turn < turns; ++turn) {
    if (1024 * turn >= held_words) continue;
    UNROLL for (u32 i = 0; i < 4; ++i) fetched[turn][i] = source.fetch(min(column(turn, i), width - 2));
  }
  float largest = 0;
  Two held[turns][4] = {};
  UNROLL for (u32 turn = 0; turn < turns; ++turn) {
    if (1024 * turn >= held_words) continue;
    UNROLL for (u32 i = 0; i < 4; ++i) {
      const Two both = held[turn][i] = source.values(fetched[turn][i]);
      largest = max(largest, max(abs(both.first), abs(both.second)));
    }
  }
  for (u32 i = 2 * held_words + thread(); i < width; i += 256) largest = max(largest, abs(source.at(i)));

  // The largest value lands between 2^14 and 2^15.
  const u32 exponent = min(max(bits_of(workgroup_max(largest)) >> 23, 15u), 254u);
  const float factor = float_of((268 - exponent) << 23);
  if (thread() == 0) op.scales[row] = float_of((exponent - 14) << 23);
  u32* out = op.out.row<u32>(row);
  UNROLL for (u32 turn = 0; turn < turns; ++turn) {
    if (1024 * turn + 4 * thread() >= held_words) continue;
    u32x4 four;
    UNROLL for (u32 i = 0; i < 4; ++i) {
      const u32 word = to_halves(held[turn][i].first * factor, held[turn][i].second * factor);
      four[i] = column(turn, i) < width ? word : 0;
    }
    *reinterpret_cast<u32x4*>(out + 1024 * turn + 4 * thread()) = four;
  }
  for (u32 place = held_words + thread(); place < words; place += 256) {
    const u32 first = 2 * staged_source(place, op.narrow), safe = min(first, width - 2);
    const u32 word = to_halves(source.at(safe) * factor, source.at(safe + 1) * factor);
    out[place] = first < width ? word : 0;
  }
}

constexpr u32 kStagedTurns = 4;

DEVICE void run(const Stage& op, u32 part) {
  stage<kStagedTurns>(op, part, PlainRow{op.x.row(grid_x()) + part * op.x.width});
}

}  // namespace haloq::gpu
