// The part of AMD's HIP runtime that we call. It is loaded when a GPU is opened, so haloq imports without it.
// Only calls that take scalars and pointers are used: their forms are the same in every release.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

// Each returns a hipError_t. Streams, events, modules and functions are opaque pointers.
#define HALOQ_HIP_CALLS(X)                                                                          \
  X(hipInit, unsigned flags)                                                                        \
  X(hipRuntimeGetVersion, int* version)                                                             \
  X(hipDeviceGetByPCIBusId, int* device, const char* address)                                       \
  X(hipSetDevice, int device)                                                                       \
  X(hipModuleLoadData, void** module, const void* image)                                            \
  X(hipModuleUnload, void* module)                                                                  \
  X(hipModuleGetFunction, void** function, void* module, const char* name)                          \
  X(hipModuleLaunchKernel, void* function, unsigned x, unsigned y, unsigned z, unsigned threads_x,  \
    unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void* stream, void** parameters, \
    void** extra)                                                                                   \
  X(hipStreamCreateWithFlags, void** stream, unsigned flags)                                        \
  X(hipStreamDestroy, void* stream)                                                                 \
  X(hipEventCreate, void** event)                                                                   \
  X(hipEventDestroy, void* event)                                                                   \
  X(hipEventRecord, void* event, void* stream)                                                      \
  X(hipEventQuery, void* event)                                                                     \
  X(hipEventElapsedTime, float* milliseconds, void* start, void* stop)                              \
  X(hipMalloc, void** memory, std::size_t bytes)                                                    \
  X(hipFree, void* memory)                                                                          \
  X(hipHostMalloc, void** memory, std::size_t bytes, unsigned flags)                                \
  X(hipHostFree, void* memory)                                                                      \
  X(hipHostRegister, void* memory, std::size_t bytes, unsigned flags)                               \
  X(hipHostUnregister, void* memory)                                                                \
  X(hipHostGetDevicePointer, void** device, void* host, unsigned flags)                             \
  X(hipMemcpyAsync, void* to, const void* from, std::size_t bytes, int kind, void* stream)

namespace haloq::gpu {

constexpr int kErrorOutOfMemory = 2;
constexpr int kErrorNotReady = 600;
constexpr int kHostToDevice = 1;
constexpr int kDeviceToHost = 2;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kRegisterMapped = 2;
constexpr unsigned kRegisterCoarseGrained = 8;  // without it the GPU does not cache the memory
constexpr std::size_t kLaunchBuffer = 1, kLaunchBufferSize = 2, kLaunchEnd = 3;

// The runtime or the GPU has failed, or has no memory left.
struct GpuError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Runtime {
  // The library stays loaded: its threads outlive any use of it.
  explicit Runtime(const std::string& library);

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
  HALOQ_HIP_CALLS(DECLARE)
#undef DECLARE
  const char* (*hipGetErrorString)(int error);
};

}  // namespace haloq::gpu
