// Small tools that all kernels share.
#pragma once

#include <accesses.h>
#include <functions.h>

namespace haloq::gpu {

constexpr float kInfinity = __builtin_inff();

DEVICE u32 lane() { return thread() % 32; }

template <class T>
DEVICE T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
DEVICE T max(T a, T b) {
  return a < b ? b : a;
}
DEVICE float min(float a, float b) { return __builtin_fminf(a, b); }
DEVICE float max(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float clamp(float x, float limit) { return min(max(x, -limit), limit); }
DEVICE float abs(float x) { return __builtin_fabsf(x); }
DEVICE float sqrt(float x) { return __builtin_sqrtf(x); }
DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float sigmoid(float x) { return 1 / (1 + exp(-x)); }
DEVICE u32 bits_of(float x) { return __builtin_bit_cast(u32, x); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }

// ln(1 + e^x). The quotient makes up for the rounding of 1 + small.
DEVICE float softplus(float x) {
  const float small = exp(-abs(x)), sum = 1 + small;
  return max(x, 0.f) + (sum == 1 ? small : log(sum) * (small / (sum - 1)));
}

DEVICE float gated(float gate, float up, float limit) {
  gate = min(gate, limit);
  return gate / (1 + exp(-gate)) * clamp(up, limit);
}

DEVICE Halves join(u32x4 low, u32x4 high) {
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
}
DEVICE u32x4 low_part(Halves x) { return __builtin_shufflevector(x, x, 0, 1, 2, 3); }
DEVICE u32x4 high_part(Halves x) { return __builtin_shufflevector(x, x, 4, 5, 6, 7); }

// Visits this thread's share of the workgroup's chunk of a row. For workgroups of 256.
template <class Visit>
DEVICE void for_columns(i64 width, Visit visit) {
  UNROLL for (u32 i = 0; i < kChunk / 256; ++i) {
    const u32 column = grid_y() * kChunk + i * 256 + thread();
    if (column < u32(width)) visit(column);
  }
}

struct Two {
  float first, second;
};

// Reads some columns before it uses any, since a store holds back the loads after it.
template <u32 count, u32 threads = 256, class Read, class Use>
DEVICE void for_some(u32 first, u32 width, Read read, Use use) {
  decltype(read(0u)) values[count];
  UNROLL for (u32 i = 0; i < count; ++i) values[i] = read(min(first + threads * i, width - 1));
  UNROLL for (u32 i = 0; i < count; ++i) {
    if (first + threads * i < width) use(first + threads * i, values[i]);
  }
}

template <class Read, class Use>
DEVICE void for_columns(u32 chunk, i64 width, Read read, Use use) {
  for_some<kChunk / 256>(chunk * kChunk + thread(), width, read, use);
}

// For weights that are used only after a sum over the row. For workgroups of 256.
DEVICE void prefetch_row(const float* row, u32 width) {
  if (32 * thread() < width) prefetch(row + 32 * thread());
}

constexpr u32 kRowLoads = 5;  // of the usual widths, this wastes least

// This thread's share of a whole row, in ascending order.
template <u32 at_once, u32 threads = 256, class Read, class Use>
DEVICE void for_row(u32 width, Read read, Use use) {
  if (at_once > 2 && width <= 2 * threads) return for_some<2, threads>(thread(), width, read, use);
  ROLLED for (u32 first = thread(); first < width; first += threads * at_once)
      for_some<at_once, threads>(first, width, read, use);
}

// ---- Reductions, in one fixed order. Every thread gets the result.

template <int mask>
DEVICE float from_lane_xor(float value) {
  return float_of(from_lane_xor<mask>(bits_of(value)));
}

template <class T, class Combine>
DEVICE T reduce_wave(T x, Combine combine) {
  x = combine(x, from_lane_xor<1>(x));
  x = combine(x, from_lane_xor<2>(x));
  x = combine(x, from_lane_xor<4>(x));
  x = combine(x, from_lane_xor<8>(x));
  return combine(x, from_lane_xor<16>(x));
}

template <class T>
DEVICE T wave_sum(T x) {
  return reduce_wave(x, [](T a, T b) { return a + b; });
}

DEVICE u32 wave_max(u32 x) {
#ifdef HALOQ_HAS_LARGEST_IN_WAVE
  return largest_in_wave(x);
#else
  return reduce_wave(x, [](u32 a, u32 b) { return max(a, b); });
#endif
}

// For workgroups of 256.
template <class Combine>
DEVICE float reduce_workgroup(float x, Combine combine) {
  auto& of_wave = shared<float[8]>();
  x = reduce_wave(x, combine);
  if (lane() == 0) of_wave[thread() / 32] = x;
  barrier();
  x = of_wave[0];
  UNROLL for (int i = 1; i < 8; ++i) x = combine(x, of_wave[i]);
  barrier();
  return x;
}

DEVICE float workgroup_sum(float x) {
  return reduce_workgroup(x, [](float a, float b) { return a + b; });
}
DEVICE float workgroup_max(float x) {
  return reduce_workgroup(x, [](float a, float b) { return max(a, b); });
}

struct Counted {
  u32 before;  // by the threads before this one
  u32 total;
};

// For workgroups of 256.
DEVICE Counted count_in_order(u32 own) {
  auto& of_wave = shared<u32[8]>();
  Counted counted{0, own};
  const auto add = [&](u32 mask, u32 other) {
    counted = {counted.before + (lane() & mask ? other : 0), counted.total + other};
  };
  add(1, from_lane_xor<1>(counted.total));
  add(2, from_lane_xor<2>(counted.total));
  add(4, from_lane_xor<4>(counted.total));
  add(8, from_lane_xor<8>(counted.total));
  add(16, from_lane_xor<16>(counted.total));
  if (lane() == 0) of_wave[wave()] = counted.total;
  barrier();
  counted.total = 0;
  UNROLL for (u32 i = 0; i < 8; ++i) {
    counted = {counted.before + (i < wave() ? of_wave[i] : 0), counted.total + of_wave[i]};
  }
  barrier();
  return counted;
}

// ---- Sequence state

DEVICE u8* page_of(const Pages& pages, i32 sequence, u32 index) {
  return as_global(pages.table.row<u8*>(sequence)[index]) + pages.offset;
}

DEVICE u8* entry_of(const Pages& pages, i32 sequence, u32 entry) {
  const u32 in_page = pages.page_entries;
  return page_of(pages, sequence, entry / in_page) +
         entry % in_page * u32(row_bytes(pages.type, pages.width));
}

}  // namespace haloq::gpu
