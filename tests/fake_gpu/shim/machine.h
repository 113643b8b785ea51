// Stands in for a target's machine.h, so that the kernels' source compiles for a CPU.
#pragma once

#include <cstdlib>
#include <span>
#include <type_traits>

#include "gpu/kernels/vectors.h"
#include "runtime/arithmetic.h"
#include "shim/workgroup.h"

#define DEVICE inline
#define TABLE constexpr
#define UNROLL
#define ROLLED
#define KERNEL(name)                                                                            \
  static void name##_body(const decltype(kernel::name)::Arguments& op);                         \
  static const bool name##_known = fake_gpu::add_kernel(kernel::name.on(kTarget), name##_body); \
  static void name##_body(const decltype(kernel::name)::Arguments& op)
#define EARLY_KERNEL KERNEL

namespace fake_gpu {

template <class Arguments>
void check_arguments(const char* kernel, const Arguments& arguments) {
  check_pointers(kernel, &arguments, sizeof arguments);
}

// Two of its strides side by side may look like an address.
inline void check_arguments(const char* kernel, const haloq::gpu::Product& op) {
  for (const haloq::gpu::Matrix& matrix : op.matrices) {
    const void* pointers[] = {op.x.data, op.scales, op.groups, matrix.weights, matrix.out};
    check_pointers(kernel, pointers, sizeof pointers);
  }
}

inline void check_arguments(const char* kernel, const haloq::gpu::GroupList& op) {
  check_pointers(kernel, &op, offsetof(haloq::gpu::GroupList, first));
  for (i64 expert = 0; expert < op.matrices.rows; ++expert)
    check_pointers(kernel, op.matrices.row(expert), 3 * 8);
}

// Which bytes of a step are padding depends on its kind.
inline void check_arguments(const char* kernel, haloq::gpu::FusedRows op) {
  for (haloq::gpu::RowStep& step : std::span(op.steps, op.count)) {
#define CHECK(Op, name)                             \
  if (step.kind == haloq::gpu::RowStep::Kind::Op) { \
    __builtin_clear_padding(&step.name);            \
    check_arguments(kernel, step.name);             \
  }
    HALOQ_ROW_STEPS(CHECK)
#undef CHECK
  }
}

template <class Arguments>
bool add_kernel(const haloq::gpu::Kernel<Arguments>& kernel, void (*body)(const Arguments&)) {
  parameter_bytes()[kernel.name] = sizeof(Arguments);
  kernels()[kernel.name] = [kernel, body](const Launch& launch) {
    // Only a product may ask for more, which gives each of its workgroups a compute unit.
    const bool spread = std::is_same_v<Arguments, haloq::gpu::Product> && kernel.shared_bytes &&
                        launch.shared_bytes > u32(kernel.shared_bytes);
    if (launch.arguments.size() != sizeof(Arguments) || launch.threads != u32(kernel.threads) ||
        (launch.shared_bytes != u32(kernel.shared_bytes) && !spread)) {
      fault(std::string("a launch does not fit ") + kernel.name);
    }
    Arguments arguments;
    std::memcpy(static_cast<void*>(&arguments), launch.arguments.data(), sizeof arguments);
    __builtin_clear_padding(&arguments);
    check_arguments(kernel.name, arguments);
    run_grid(launch, [&] { body(arguments); });
  };
  return true;
}

}  // namespace fake_gpu

namespace haloq::gpu {

constexpr Target kTarget = Target::SHIM_TARGET;

inline u32 thread() { return fake_gpu::place.thread; }
inline i32 same_in_wave(i32 value) { return value; }
inline u32 wave() { return thread() / 32; }
inline u32 grid_x() { return fake_gpu::place.workgroup[0]; }
inline u32 grid_y() { return fake_gpu::place.workgroup[1]; }
inline u32 grid_z() { return fake_gpu::place.workgroup[2]; }

template <class T>
T* as_global(T* address) {
  return address;
}

template <class T>
T& shared() {
  constexpr std::size_t kAlignment = kTarget == Target::Gfx1151 ? 32 : 1024,
                        kSlack = kTarget == Target::Gfx1151 ? 0 : 16;
  static void* const memory =
      std::aligned_alloc(kAlignment, tiles(sizeof(T) + kSlack, kAlignment) * kAlignment);
  static u64 owner = 0;
  if (owner != fake_gpu::place.serial) std::memset(memory, 0xff, sizeof(T));
  owner = fake_gpu::place.serial;
  return *static_cast<T*>(memory);
}

template <class T>
T& large_shared() {
  return shared<T>();
}

inline void prefetch(const void*) {}
inline void await_inputs() {}
inline void await_end() {}
inline void barrier() { fake_gpu::meet(fake_gpu::Meeting::Barrier); }
inline void increment(u32& counter) { ++counter; }

template <int mask>
u32 from_lane_xor(u32 value) {
  fake_gpu::exchange.given[thread() % 32] = value;
  fake_gpu::meet(fake_gpu::Meeting::Exchange);
  return fake_gpu::exchange.taken[thread() % 32 ^ mask];
}

inline u32 ballot(bool vote) {
  from_lane_xor<0>(vote);
  u32 votes = 0;
  for (u32 lane = 0; lane < 32; ++lane) votes |= fake_gpu::exchange.taken[lane] << lane;
  return votes;
}

inline f32x8 wmma(Halves a, Halves b, f32x8 sums) {
  fake_gpu::Matrices& matrices = fake_gpu::exchange.matrices;
  const u32 lane = thread() % 32;
  std::memcpy(matrices.a[lane], &a, 32);
  std::memcpy(matrices.b[lane], &b, 32);
  std::memcpy(matrices.sums[lane], &sums, 32);
  fake_gpu::exchange.together = [] { fake_gpu::exchange.matrices.multiply(); };
  fake_gpu::meet(fake_gpu::Meeting::Together);
  std::memcpy(&sums, matrices.sums[lane], 32);
  return sums;
}

inline u32 pick_bytes(u32 high, u32 low, u32 selector) {
  return fake_gpu::permute_bytes(high, low, selector);
}

template <u32 which>
u32 half_twice(u32 both) {
  return (both >> 16 * which & 0xffff) * 0x10001;
}

inline __m128 widened(u32 halves) { return _mm_cvtph_ps(_mm_cvtsi32_si128(halves)); }
inline u32 narrowed(__m128 x) { return _mm_cvtsi128_si32(_mm_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline float from_half(u16 bits) { return fake_gpu::widen(bits); }
inline u32 to_halves(float first, float second) { return narrowed(__m128{first, second}); }
inline u32 add_halves(u32 a, u32 b) { return narrowed(widened(a) + widened(b)); }
inline u32 multiply_halves(u32 a, u32 b) { return narrowed(widened(a) * widened(b)); }
inline u32 fma_halves(u32 a, u32 b, u32 c) {
  return narrowed(_mm_fmadd_ps(widened(a), widened(b), widened(c)));
}

inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_exp2(float x) { return __builtin_exp2f(x); }

}  // namespace haloq::gpu

#ifdef SHIM_NVIDIA
#include "shim/nvidia.h"
#endif
