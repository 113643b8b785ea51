// All that kernels use of an NVIDIA GPU. The test bench has a second machine.h, which runs them on a CPU.
#pragma once

#include "../../kernels/vectors.h"

#define DEVICE inline __attribute__((device, always_inline))
// Constant memory would serve the lanes of a wave one after the other.
#define TABLE __attribute__((device))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("nounroll")
// An early kernel calls `await_inputs` and `await_end` itself.
#define EARLY_KERNEL(name)                                                                        \
  extern "C" __attribute__((global, launch_bounds(kernel::name.on(kTarget).threads,               \
                                                  kernel::name.on(kTarget).least_resident))) void \
  name(__attribute__((grid_constant)) const decltype(kernel::name)::Arguments op)
#define KERNEL(name)                                                           \
  static DEVICE void name##_body(const decltype(kernel::name)::Arguments& op); \
  EARLY_KERNEL(name) {                                                         \
    await_inputs();                                                            \
    name##_body(op);                                                           \
    await_end();                                                               \
  }                                                                            \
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

// On Hopper a kernel starts as soon as the one before admits it. Until it has waited for that one's end, it
// may neither write memory nor rely on what it reads. Every workgroup must wait, or the next could pass both.
DEVICE void await_last_kernel() {
  if constexpr (kTarget == Target::Sm90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// If the host has found that the two do not meet, it says so with an odd size of shared memory. The kernel
// then waits only before it ends.
DEVICE bool runs_beside_last() {
  u32 bytes = 0;
  if constexpr (kTarget == Target::Sm90) asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return bytes % 2;
}

// Also admits the next kernel. The fence drops what earlier kernels have left in this processor's cache.
DEVICE void await_inputs() {
  if (!runs_beside_last()) await_last_kernel();
  if constexpr (kTarget == Target::Sm90) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  if (runs_beside_last()) asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

DEVICE void await_end() {
  if (runs_beside_last()) await_last_kernel();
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

// Of global memory. The compiler would merge plain ones with a choice of narrower ones beside them.
DEVICE void load_whole(u32 (&w)[2], const void* from) {
  asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from) : "memory");
}
DEVICE void load_whole(u32 (&w)[4], const void* from) {
  asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "l"(from)
               : "memory");
}
DEVICE void store_whole(void* to, const u32 (&w)[2]) {
  asm volatile("st.global.v2.b32 [%2], {%0, %1};" ::"r"(w[0]), "r"(w[1]), "l"(to) : "memory");
}
DEVICE void store_whole(void* to, const u32 (&w)[4]) {
  asm volatile("st.global.v4.b32 [%4], {%0, %1, %2, %3};" ::"r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]),
               "l"(to)
               : "memory");
}

// For an address that was read from memory.
template <class T>
DEVICE T* as_global(T* address) {
  return (T*)(__attribute__((address_space(1))) T*)reinterpret_cast<u64>(address);
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE u32 shared_address(const void* place) {
  return u32(reinterpret_cast<u64>((const __attribute__((address_space(3))) void*)place));
}

// From a table in shared memory that no longer changes, at the sum of the products of two words' bytes.
DEVICE u32x4 look_up(const u32x4* table, u32 indices, u32 strides) {
  u32 a, b, c, d;
  asm("{\n\t.reg .b32 place;\n\tdp4a.u32.u32 place, %4, %5, %6;\n\tld.shared.v4.b32 {%0, %1, %2, %3}, "
      "[place];\n\t}"
      : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
      : "r"(indices), "r"(strides), "r"(shared_address(table)));
  return u32x4{a, b, c, d};
}

// From shared memory. Lanes that do not want it keep what they have, and take none of its time.
DEVICE void load_if(bool wanted, u32x4& value, const void* from) {
  u32 a = value[0], b = value[1], c = value[2], d = value[3];
  asm volatile(
      "{\n\t.reg .pred p;\n\tsetp.ne.b32 p, %4, 0;\n\t@p ld.shared.v4.b32 {%0, %1, %2, %3}, [%5];\n\t}"
      : "+r"(a), "+r"(b), "+r"(c), "+r"(d)
      : "r"(u32(wanted)), "r"(shared_address(from))
      : "memory");
  value = u32x4{a, b, c, d};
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

// The first lane's value. The compiler then knows that a branch on it parts no lanes.
DEVICE u32 for_whole_wave(u32 value) { return __nvvm_shfl_sync_idx_i32(~0u, value, 0, 31); }

#define HALOQ_HAS_LARGEST_IN_WAVE
DEVICE u32 largest_in_wave(u32 value) { return __nvvm_redux_sync_umax(value, ~0u); }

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

// The same as `mma` for each eight columns. Those lie 128 bytes apart from `offset` on, in shared memory,
// with bits 4 to 6 of each address flipped by bits 7 to 9.
template <u32 count>
DEVICE void wide_mma(float (&sums)[count], u32x4 rows, const u8* tile, u32 offset) {
  const u64 descriptor =
      ((shared_address(tile) >> 4) + (offset / 16 + (1 << 16))) | u64{1024 / 16} << 32 | u64{1} << 62;
#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define TEN(n) \
  "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define MULTIPLY(n, operands, ...)                                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" operands ", 1, 1, 1, 0;" \
               : __VA_ARGS__                                                                       \
               : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(descriptor))
  if constexpr (count == 4) {
    MULTIPLY(8, "%0, %1, %2, %3}, {%4, %5, %6, %7}, %8", FOUR(0));
  } else if constexpr (count == 16) {
    MULTIPLY(32, TEN() "%10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20", SIXTEEN(0));
  } else {
    MULTIPLY(128, TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68",
             SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48));
  }
#undef MULTIPLY
#undef TEN
#undef SIXTEEN
#undef FOUR
}

// Whatever a register holds, which spares setting it.
DEVICE u32 any_word() {
  u32 word;
  asm volatile("" : "=r"(word));
  return word;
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

// bits | (more & mask), which the compiler does not always see as one instruction.
template <u32 mask>
DEVICE u32 or_masked(u32 bits, u32 more) {
  asm("lop3.b32 %0, %0, %1, %2, 0xf8;" : "+r"(bits) : "r"(more), "n"(mask));
  return bits;
}

// One half of a word, twice. In this form the instruction that uses it makes the choice for nothing.
template <u32 which>
DEVICE u32 half_twice(u32 both) {
  asm("{\n\t.reg .b16 h<2>;\n\tmov.b32 {h0, h1}, %0;\n\tmov.b32 %0, {h%1, h%1};\n\t}"
      : "+r"(both)
      : "n"(which));
  return both;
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

DEVICE float fast_reciprocal(float x) { return __nvvm_rcp_approx_ftz_f(x); }
DEVICE float fast_exp2(float x) { return __nvvm_ex2_approx_ftz_f(x); }

}  // namespace haloq::gpu
