// The rest of targets/nvidia/machine.h, as the PTX manual describes its instructions. A misaligned access is
// a fault, and a copy arrives as late as it may.
#pragma once

#include <deque>

#include "runtime/memory.h"

namespace fake_gpu {

inline void require_alignment(const void* address, u64 bytes) {
  if (reinterpret_cast<u64>(address) % bytes) fault("a misaligned access");
}

struct Copies {
  using Group = std::vector<std::pair<void*, const void*>>;
  Group open;
  std::deque<Group> ended;
  u64 owner = 0;
};

inline Copies& own_copies() {
  static Copies of_thread[1024];
  Copies& own = of_thread[place.thread];
  if (own.owner != place.serial) own = {{}, {}, place.serial};
  return own;
}

// What the lanes give to an instruction of the whole wave, and get from it.
struct WaveOperands {
  const u16* addresses[32];
  u32 rows[32][4];
  u32 columns[32][2];
  float* sums[32];
  u32 loaded[32][4];

  // Adds the products with eight columns, whose 16 values column(n) gives, to four sums of each lane.
  template <class Column>
  void multiply(u32 eights, Column column) {
    alignas(32) float a[16][16];  // [depth][row]
    for (u32 lane = 0; lane < 32; ++lane) {
      for (u32 i = 0; i < 8; ++i)
        a[i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] =
            widen(rows[lane][i / 2] >> i % 2 * 16);
    }
    for (u32 n = 0; n < 8 * eights; ++n) {
      const auto sum = [&](u32 row) -> float& {
        return sums[row % 8 * 4 + n % 8 / 2][n / 8 * 4 + row / 8 * 2 + n % 2];
      };
      float totals[16];
      for (u32 row = 0; row < 16; ++row) totals[row] = sum(row);
      for (u32 k = 0; k < 16; ++k) {
        const __m256 b = _mm256_set1_ps(widen(column(n, k)));
        for (u32 row : {0, 8})
          _mm256_storeu_ps(totals + row,
                           _mm256_fmadd_ps(_mm256_load_ps(a[k] + row), b, _mm256_loadu_ps(totals + row)));
      }
      for (u32 row = 0; row < 16; ++row) sum(row) = totals[row];
    }
  }
};
inline WaveOperands wave_operands;

inline void together(void (*instruction)()) {
  exchange.together = instruction;
  meet(Meeting::Together);
}

}  // namespace fake_gpu

namespace haloq::gpu {

template <class T, u32 alignment>
T load_aligned(const void* from) {
  fake_gpu::require_alignment(from, alignment);
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <u32 alignment, class T>
void store_aligned(void* to, T value) {
  fake_gpu::require_alignment(to, alignment);
  std::memcpy(to, &value, sizeof value);
}

template <u32 count>
void load_whole(u32 (&words)[count], const void* from) {
  fake_gpu::require_alignment(from, sizeof words);
  std::memcpy(words, from, sizeof words);
}

template <u32 count>
void store_whole(void* to, const u32 (&words)[count]) {
  fake_gpu::require_alignment(to, sizeof words);
  std::memcpy(to, words, sizeof words);
}

inline u32x4 look_up(const u32x4* table, u32 indices, u32 strides) {
  u32 place = 0;
  for (u32 shift = 0; shift < 32; shift += 8) place += (indices >> shift & 255) * (strides >> shift & 255);
  return load_aligned<u32x4, 16>(reinterpret_cast<const u8*>(table) + place);
}

template <u32 mask>
u32 or_masked(u32 bits, u32 more) {
  return bits | (more & mask);
}

inline u32 for_whole_wave(u32 value) { return value; }
inline void await_last_kernel() {}
inline u32 any_word() { return ~0u; }

inline void load_if(bool wanted, u32x4& value, const void* from) {
  if (wanted) value = load_aligned<u32x4, 16>(from);
}

inline u32 shared_address(const void* place) { return reinterpret_cast<u64>(place); }

inline u32 shift_in(u32 high, u32 low, u32 bits) { return (u64{high} << 32 | low) >> bits % 32; }

inline void start_copy(void* to, const void* from) {
  fake_gpu::require_alignment(to, 16);
  fake_gpu::require_alignment(from, 16);
  if (!fake_gpu::find_region(reinterpret_cast<u64>(from), 16)) fake_gpu::fault("a copy from unknown memory");
  std::memset(to, 0xff, 16);
  fake_gpu::own_copies().open.emplace_back(to, from);
}

inline void end_copies() {
  fake_gpu::Copies& own = fake_gpu::own_copies();
  own.ended.emplace_back().swap(own.open);
}

template <u32 pending_groups>
void await_copies() {
  for (auto& ended = fake_gpu::own_copies().ended; ended.size() > pending_groups; ended.pop_front()) {
    for (const auto& [to, from] : ended.front()) std::memcpy(to, from, 16);
  }
}

template <bool transposed>
u32x4 load_matrices(const void* row) {
  using fake_gpu::wave_operands;
  fake_gpu::require_alignment(row, 16);
  wave_operands.addresses[thread() % 32] = static_cast<const u16*>(row);
  fake_gpu::together([] {
    for (u32 lane = 0; lane < 32; ++lane) {
      for (u32 matrix = 0; matrix < 4; ++matrix) {
        const u16* const* rows = wave_operands.addresses + 8 * matrix;
        const auto at = [&](u32 i) -> u32 { return transposed ? rows[i][lane / 4] : rows[lane / 4][i]; };
        wave_operands.loaded[lane][matrix] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
      }
    }
  });
  return load_aligned<u32x4, 1>(wave_operands.loaded[thread() % 32]);
}

inline void mma(float* sums, u32x4 rows, u32 low, u32 high) {
  using fake_gpu::wave_operands;
  store_aligned<1>(wave_operands.rows[thread() % 32], rows);
  store_aligned<1>(wave_operands.columns[thread() % 32], u32x2{low, high});
  wave_operands.sums[thread() % 32] = sums;
  fake_gpu::together([] {
    wave_operands.multiply(
        1, [](u32 n, u32 k) { return wave_operands.columns[4 * n + k % 8 / 2][k / 8] >> k % 2 * 16; });
  });
}

template <u32 count>
void wide_mma(float (&sums)[count], u32x4 rows, const u8* tile, u32 offset) {
  using fake_gpu::wave_operands;
  store_aligned<1>(wave_operands.rows[thread() % 32], rows);
  wave_operands.sums[thread() % 32] = sums;
  wave_operands.addresses[0] = reinterpret_cast<const u16*>(tile + offset);
  fake_gpu::together([] {
    wave_operands.multiply(count / 4, [](u32 n, u32 k) {
      const u64 address = reinterpret_cast<u64>(wave_operands.addresses[0] + 64 * n + k);
      return *reinterpret_cast<const u16*>(address ^ (address >> 3 & 0x70));
    });
  });
}

inline void show_copies_to_wide_mma() {}
inline void begin_wide_mmas() {}
template <u32 pending_groups>
void end_wide_mmas() {}
inline void settle(float&) {}

}  // namespace haloq::gpu
