// All that kernels use of gfx1151. The test bench has a second machine.h, which runs them on a CPU.
#pragma once

#include "../../kernels/vectors.h"

#define DEVICE inline __attribute__((device, always_inline))
#define TABLE constexpr
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("nounroll")
#define KERNEL(name)                                                                                     \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(kernel::name.on(kTarget).threads,        \
                                                                kernel::name.on(kTarget).threads))) void \
  name(const decltype(kernel::name)::Arguments op)
#define EARLY_KERNEL KERNEL

namespace haloq::gpu {

constexpr Target kTarget = Target::Gfx1151;

using f16x2 = _Float16 __attribute__((vector_size(4)));
using f16x16 = _Float16 __attribute__((vector_size(32)));

DEVICE u32 thread() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE i32 same_in_wave(i32 value) { return __builtin_amdgcn_readfirstlane(value); }  // a promise
DEVICE u32 wave() { return same_in_wave(thread() / 32); }
DEVICE u32 grid_x() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 grid_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE u32 grid_z() { return __builtin_amdgcn_workgroup_id_z(); }

// The workgroup's one T, which starts undefined.
template <class T>
DEVICE T& shared() {
  __attribute__((shared)) T value;
  return value;
}

template <class T>
DEVICE T& large_shared() {
  return shared<T>();
}

// For an address that was read from memory. Waits for its loads then leave those of shared memory alone.
template <class T>
DEVICE T* as_global(T* address) {
  return (T*)(__attribute__((address_space(1))) T*)reinterpret_cast<u64>(address);
}

DEVICE void prefetch(const void*) {}

// Kernels run one after the other.
DEVICE void await_inputs() {}
DEVICE void await_end() {}

DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE void increment(u32& counter) { __atomic_fetch_add(&counter, 1, __ATOMIC_RELAXED); }

// Clang moves an instruction that reads other lanes into a later branch that only some lanes take. This
// stops it, and so does -disable-machine-sink. We use both.
template <class T>
DEVICE T pin(T value) {
#ifndef HALOQ_WITHOUT_PIN
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// ---- Every lane of a wave must reach these together.

template <int mask>
DEVICE u32 from_lane_xor(u32 value) {
  if constexpr (mask == 16) {
    return pin(__builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, false, false));
  } else {
    return pin(__builtin_amdgcn_update_dpp(0u, value, 0x160 | mask, 15, 15, true));
  }
}

DEVICE u32 ballot(bool vote) { return __builtin_amdgcn_ballot_w32(vote); }

// Lane l gives row l % 16 of both a and b, and gets back sums[i] + a[2 * i + l / 16] . b[l % 16].
DEVICE f32x8 wmma(Halves a, Halves b, f32x8 sums) {
  return pin(__builtin_amdgcn_wmma_f32_16x16x16_f16_w32(f16x16(a), f16x16(b), sums));
}

// ---- Arithmetic

// Each selector byte picks one of the eight bytes of (high, low).
DEVICE u32 pick_bytes(u32 high, u32 low, u32 selector) { return __builtin_amdgcn_perm(high, low, selector); }

template <u32 which>
DEVICE u32 half_twice(u32 both) {
  return pick_bytes(0, both, which ? 0x03020302 : 0x01000100);
}

DEVICE float from_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u32 to_halves(float first, float second) { return u32(f16x2{_Float16(first), _Float16(second)}); }
DEVICE u32 add_halves(u32 a, u32 b) { return u32(f16x2(a) + f16x2(b)); }
DEVICE u32 multiply_halves(u32 a, u32 b) { return u32(f16x2(a) * f16x2(b)); }
DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
  return u32(__builtin_elementwise_fma(f16x2(a), f16x2(b), f16x2(c)));
}

DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

}  // namespace haloq::gpu
