// All that kernels use of an NVIDIA GPU. The test bench has a second machine.h, which runs them on a CPU.
#pragma once

#include "../../kernels/vectors.h"

#define DEVICE inline __attribute__((device, always_inline))
// Constant memory would serve the lanes of a wave one after the other.
#define TABLE __attribute__((device))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("nounroll")
#define KERNEL(name)                                                                             \
  static DEVICE void name##_body(const decltype(kernel::name)::Arguments& op);                   \
  extern "C" __attribute__((global, launch_bounds(kernel::name.on(kTarget).threads))) void name( \
      __attribute__((grid_constant)) const decltype(kernel::name)::Arguments op) {               \
    follow_last_kernel();                                                                        \
    name##_body(op);                                                                             \
  }                                                                                              \
  static DEVICE void name##_body(const decltype(kernel::name)::Arguments& op)

extern __attribute__((shared, aligned(1024))) unsigned char launch_shared[];

namespace haloq::gpu {

constexpr Target kTarget = __CUDA_ARCH__ == 900 ? Target::Sm90 : Target::Sm80;

using f16x2 = _Float16 __attribute__((vector_size(4)));

DEVICE u32 thread() { return __nvvm_read_ptx_sreg_tid_x(); }
DEVICE i32 same_in_wave(i32 value) { return value; }
DEVICE u32 wave() { return thread() / 32; }
DEVICE u32 grid_x() { return __nvvm_read_ptx_sreg_ctaid_x(); }
DEVICE u32 grid_y() { return __nvvm_read_ptx_sreg_ctaid_y(); }
DEVICE u32 grid_z() { return __nvvm_read_ptx_sreg_ctaid_z(); }

// On Hopper a kernel may be placed while the one before it runs. It touches no memory until that has ended.
DEVICE void follow_last_kernel() {
#if __CUDA_ARCH__ == 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The workgroup's one T, which starts undefined. All of them together may take 48 KiB.
template <class T>
DEVICE T& shared() {
  __attribute__((shared)) T value;
  return value;
}

// The same in the memory that the launch asks for. A kernel has at most one.
template <class T>
DEVICE T& large_shared() {
  return *reinterpret_cast<T*>(launch_shared);
}

DEVICE void barrier() { __syncthreads(); }
DEVICE void increment(u32& counter) { __atomic_fetch_add(&counter, 1, __ATOMIC_RELAXED); }

// ---- Memory

template <class T, u32 alignment>
DEVICE T load_aligned(const void* from) {
  typedef T __attribute__((aligned(alignment), may_alias)) Aligned;
  return *static_cast<const Aligned*>(from);
}

template <u32 alignment, class T>
DEVICE void store_aligned(void* to, T value) {
  typedef T __attribute__((aligned(alignment), may_alias)) Aligned;
  *static_cast<Aligned*>(to) = value;
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE u32 shared_address(const void* place) {
  return u32(reinterpret_cast<u64>((const __attribute__((address_space(3))) void*)place));
}

// Sixteen aligned bytes to shared memory. They have arrived after `end_copies`, and then `await_copies`.
DEVICE void start_copy(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}
DEVICE void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <u32 pending_groups>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending_groups) : "memory");
}

// ---- Every lane of a wave must reach these together.

template <int mask>
DEVICE u32 from_lane_xor(u32 value) {
  return __nvvm_shfl_sync_bfly_i32(~0u, value, mask, 31);
}

DEVICE u32 ballot(bool vote) { return __nvvm_vote_ballot_sync(~0u, vote); }

// Lane 8 * m + r names row r of the 8 by 8 matrix m. Of each, lane l gets word l % 4 of row l / 4.
template <bool transposed>
DEVICE u32x4 load_matrices(const void* row) {
  u32 a, b, c, d;
  if constexpr (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(shared_address(row))
                 : "memory");
  }
  return u32x4{a, b, c, d};
}

// 16 rows by 8 columns, 16 deep. With g = l / 4 and t = l % 4, lane l gives word t of rows g and g + 8, then
// their word t + 4, and those two words of column g. It has the sums of both rows with columns 2t and 2t + 1.
DEVICE void mma(float* sums, u32x4 rows, u32 low, u32 high) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(low), "r"(high));
}

// ---- Hopper's products, which four waves start together and which run while they go on.

DEVICE void show_copies_to_wide_mma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_wide_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
template <u32 pending_groups>
DEVICE void end_wide_mmas() {
  asm volatile("wgmma.commit_group.sync.aligned;\n\twgmma.wait_group.sync.aligned %0;" ::"n"(pending_groups)
               : "memory");
}

// The same as sixteen `mma` side by side. The columns lie 128 bytes apart in shared memory, with bits 4 to 6
// of each address flipped by bits 7 to 9.
DEVICE void wide_mma(float (&sums)[64], u32x4 rows, const void* columns) {
  const u64 descriptor = (shared_address(columns) >> 4 | 1 << 16) | u64{1024 / 16} << 32 | u64{1} << 62;
#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define TEN(n) \
  "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" TEN() TEN(1) TEN(2) TEN(3) TEN(4)
                   TEN(5) "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
               : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)
               : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(descriptor));
#undef TEN
#undef SIXTEEN
#undef FOUR
}

// Keeps the use of a sum behind the wait for it.
DEVICE void settle(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// ---- Arithmetic

// Each selector byte picks one of the eight bytes of (high, low).
DEVICE u32 pick_bytes(u32 high, u32 low, u32 selector) {
  const u32 pairs = selector | selector >> 4;
  return __nvvm_prmt(low, high, (pairs & 0xff) | (pairs >> 8 & 0xff00));
}

// The low word of (high, low) >> bits.
DEVICE u32 shift_in(u32 high, u32 low, u32 bits) {
  u32 word;
  asm("shf.r.wrap.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(bits));
  return word;
}

DEVICE float from_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u32 to_halves(float first, float second) {
  u32 both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
  return both;
}
DEVICE u32 add_halves(u32 a, u32 b) { return u32(f16x2(a) + f16x2(b)); }
DEVICE u32 multiply_halves(u32 a, u32 b) { return u32(f16x2(a) * f16x2(b)); }
DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
  return u32(__builtin_elementwise_fma(f16x2(a), f16x2(b), f16x2(c)));
}

DEVICE float fast_exp2(float x) { return __nvvm_ex2_approx_ftz_f(x); }

}  // namespace haloq::gpu
