// Compiles only if native/gpu/runtime.h agrees with AMD's header, taking pointers alike and enums as int.
#include <hip/hip_runtime_api.h>

#include <type_traits>

#include "gpu/runtime.h"

template <class T>
struct Plain {
  using type = std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T>;
};
template <class T>
struct Plain<T*> {
  using Target = std::conditional_t<std::is_class_v<T>, void, T>;  // a handle
  using type = typename std::conditional_t<std::is_pointer_v<T>, Plain<T>, std::type_identity<Target>>::type*;
};

template <class Ours, class Result, class... Parameters>
constexpr bool agrees(Result (*)(Parameters...)) {
  return std::is_same_v<Ours, typename Plain<Result>::type (*)(typename Plain<Parameters>::type...)>;
}

using namespace haloq::gpu;

#define CHECK(name, ...) static_assert(agrees<decltype(Runtime::name)>(&::name), #name);
HALOQ_HIP_CALLS(CHECK)
CHECK(hipGetErrorString)

static_assert(kErrorOutOfMemory == hipErrorOutOfMemory && kErrorNotReady == hipErrorNotReady);
static_assert(kHostToDevice == hipMemcpyHostToDevice && kDeviceToHost == hipMemcpyDeviceToHost);
static_assert(kStreamNonBlocking == hipStreamNonBlocking && kRegisterMapped == hipHostRegisterMapped);
static_assert(kRegisterCoarseGrained == hipExtHostRegisterCoarseGrained);

// These are pointers, which a constant expression may not look into.
int main() {
  const auto number = [](void* marker) { return reinterpret_cast<std::size_t>(marker); };
  return !(number(HIP_LAUNCH_PARAM_BUFFER_POINTER) == kLaunchBuffer &&
           number(HIP_LAUNCH_PARAM_BUFFER_SIZE) == kLaunchBufferSize &&
           number(HIP_LAUNCH_PARAM_END) == kLaunchEnd);
}
