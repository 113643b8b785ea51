// Compiles only if native/gpu/runtime.h agrees with AMD's header, or with NVIDIA's under -DCUDA, taking
// pointers and CUDA's addresses alike, and enums as int.
#ifdef CUDA
#include <cuda.h>
#else
#include <hip/hip_runtime_api.h>
#endif

#include <string_view>
#include <type_traits>

#include "gpu/runtime.h"

template <class T>
struct Plain {
  using type = std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T>;
};
template <>
struct Plain<unsigned long long> {
  using type = void*;
};
template <class T>
struct Plain<T*> {
  using Target = std::conditional_t<std::is_class_v<T>, void, T>;  // a handle
  using type = typename Plain<std::remove_const_t<Target>>::type*;
};

template <class... Ours, class Result, class... Theirs>
constexpr bool agrees(int (*)(Ours...), Result (*)(Theirs...)) {
  return std::is_same_v<int(typename Plain<Ours>::type...),
                        typename Plain<Result>::type(typename Plain<Theirs>::type...)>;
}

using namespace haloq::gpu;

#define CHECK(name, ...) static_assert(agrees(static_cast<int (*)(__VA_ARGS__)>(nullptr), &::name), #name);

#ifdef CUDA

// The header turns a name into that of its newest version, which is the one that we must look up. Two of
// those came too late for the drivers that we serve, and have the form of the first.
#define TEXT(name) #name
constexpr bool is_newest(std::string_view ours, std::string_view newest) {
  return ours == newest || ours == "cuEventElapsedTime" || ours == "cuDeviceGetUuid";
}
#define EXPANDED(name) TEXT(name)
#define CHECK_CUDA(name, ...) CHECK(name, __VA_ARGS__) static_assert(is_newest(#name, EXPANDED(name)), #name);
#define CHECK_COMMON(name, hip, cuda, ...) \
  CHECK(cuda, __VA_ARGS__) static_assert(is_newest(#cuda, EXPANDED(cuda)), #cuda);
HALOQ_COMMON_CALLS(CHECK_COMMON)
HALOQ_CUDA_CALLS(CHECK_CUDA)
static_assert(sizeof(CudaLaunch) == sizeof(CUlaunchConfig) &&
              offsetof(CudaLaunch, attribute_count) == offsetof(CUlaunchConfig, numAttrs));
static_assert(sizeof(CudaLaunchAttribute) == sizeof(CUlaunchAttribute) &&
              offsetof(CudaLaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(kMayOverlapLastKernel == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);

static_assert(kErrorOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY && kErrorNotReady == CUDA_ERROR_NOT_READY);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING && kEventWithoutTiming == CU_EVENT_DISABLE_TIMING);
static_assert(kHostMapped == CU_MEMHOSTREGISTER_DEVICEMAP && kHostMapped == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(kCaptureThreadLocal == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL && sizeof(CUuuid) == 16);
static_assert(kCudaComputeUnits == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(kCudaMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kCudaMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kCudaSharedBytes == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
static_assert(kStaticSharedBytes == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
static_assert(kMostDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(kJitErrorLog == CU_JIT_ERROR_LOG_BUFFER &&
              kJitErrorLogBytes == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES);

int main() {}

#else

#define CHECK_COMMON(name, hip, cuda, ...) CHECK(hip, __VA_ARGS__)
HALOQ_COMMON_CALLS(CHECK_COMMON)
HALOQ_HIP_CALLS(CHECK)
static_assert(std::is_same_v<decltype(&hipGetErrorString), const char* (*)(hipError_t)>);

static_assert(kErrorOutOfMemory == hipErrorOutOfMemory && kErrorNotReady == hipErrorNotReady);
static_assert(kHostToDevice == hipMemcpyHostToDevice && kDeviceToHost == hipMemcpyDeviceToHost);
static_assert(kStreamNonBlocking == hipStreamNonBlocking && kEventWithoutTiming == hipEventDisableTiming);
static_assert(kHostMapped == hipHostRegisterMapped && kHostMapped == hipHostMallocMapped);
static_assert(kRegisterCoarseGrained == hipExtHostRegisterCoarseGrained);
static_assert(kCaptureThreadLocal == hipStreamCaptureModeThreadLocal);
static_assert(kHipComputeUnits == hipDeviceAttributeMultiprocessorCount);
static_assert(kHipSharedBytes == hipDeviceAttributeMaxSharedMemoryPerBlock);

// These are pointers, which a constant expression may not look into.
int main() {
  const auto number = [](void* marker) { return reinterpret_cast<std::size_t>(marker); };
  return !(number(HIP_LAUNCH_PARAM_BUFFER_POINTER) == kLaunchBuffer &&
           number(HIP_LAUNCH_PARAM_BUFFER_SIZE) == kLaunchBufferSize &&
           number(HIP_LAUNCH_PARAM_END) == kLaunchEnd);
}

#endif
