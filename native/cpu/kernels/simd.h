// The few vector steps that differ between instruction sets. All the kernels are written on top of them,
// once.
//
// Lanes hold different outputs, never parts of one sum, so the number of lanes changes no bit. The only sums
// across lanes are of integers, and `Sum` in maths.h, which always has 16 parts.
#pragma once

#include <cstring>
#include <type_traits>

#include "formats/types.h"

#ifdef __AVX2__
// GCC 12's intrinsics warn about their own placeholder values.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#if defined(HALOQ_VNNI)
#define HALOQ_ISA avx512vnni
#elif defined(HALOQ_AVX512)
#define HALOQ_ISA avx512
#elif defined(HALOQ_AVX2)
#define HALOQ_ISA avx2
#else
#define HALOQ_ISA portable
#endif

#define INLINE inline __attribute__((always_inline))
#define ROLLED _Pragma("GCC unroll 1")
#ifdef __SANITIZE_ADDRESS__
#define UNROLL  // a check in each copy of a loop's body takes minutes to compile
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace haloq::cpu {
// AMD's L2 holds a non-temporal line until it is used and then drops it first, so that weights streaming past
// do not push out everything else. Other CPUs hold it in L1 alone, where it would not last.
extern const bool kHoldsStreamedLines;
}  // namespace haloq::cpu

namespace haloq::cpu::HALOQ_ISA {

#if defined(HALOQ_AVX512)
constexpr int kLanes = 16;
#elif defined(HALOQ_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef i32 Ints __attribute__((vector_size(4 * kLanes)));
typedef u32 Words __attribute__((vector_size(4 * kLanes)));
typedef u16 Shorts __attribute__((vector_size(2 * kLanes)));

template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// For bytes that are used once. Any address will do: a prefetch never faults.
INLINE void prefetch(u64 address) {
  const void* line = reinterpret_cast<void*>(address);
  kHoldsStreamedLines ? __builtin_prefetch(line, 0, 0) : __builtin_prefetch(line, 0, 2);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(i32 value) { return value - Ints{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Floats to_floats(Words value) { return to_floats(Ints(value)); }

INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// One row of a matrix for each lane.
struct LaneRows {
  const u8* row[kLanes];

  INLINE Shorts shorts_at(i64 offset) const {
    Shorts shorts{};
    UNROLL for (int lane = 0; lane < kLanes; ++lane) shorts[lane] = load<u16>(row[lane] + offset);
    return shorts;
  }
  // words[i] has the i-th four bytes from `offset` of each row.
  INLINE void transpose(i64 offset, Words words[8]) const;
  INLINE void transpose_four(i64 offset, Words words[4]) const;
};

// Calls work(std::integral_constant<int, count>) for a count from 1 to kMost.
template <int kMost, class Work>
INLINE void with_constant(i64 count, const Work& work) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, work);
  }
  work(std::integral_constant<int, kMost>{});
}

}  // namespace haloq::cpu::HALOQ_ISA

// Each of these defines:
//   fma
//   load_some, store_some     the first lanes only; the others load as zero
//   from_halves, to_halves    IEEE binary16
//   widen                     unsigned bytes or shorts to lanes
//   store_bytes               lanes in the range of a signed byte
//   largest, total            across the lanes
//   lanes_above               a bit for each lane that is greater
//   look_up_nibbles           each byte, which is below 16, in a table of bytes
//   look_up_words, _pairs     each lane in a table whose entries have one word, or two
//   shuffle_bytes             x86 only: each byte from its place among its 16
//   negate_bytes              x86 only: those whose byte of `flags` has the one bit of its byte of `bits`
//   dot_small, dot_full       sum += 4 weight bytes . 4 input bytes, exactly. `dot_small` takes unsigned
//                             weights below 128, and `dot_full` any signed ones, plus kFullOffset each
#if defined(HALOQ_AVX512)
#include "cpu/kernels/simd_avx512.h"
#elif defined(HALOQ_AVX2)
#include "cpu/kernels/simd_avx2.h"
#else
#include "cpu/kernels/simd_portable.h"
#endif
