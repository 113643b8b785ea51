// The part of AMD's HIP runtime and of NVIDIA's CUDA driver that we call. One of them is loaded when a GPU is
// opened, so haloq imports without either. Only calls that take scalars and pointers are used: their forms
// are the same in every release.
#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>

#include "formats/types.h"

// Calls that differ only in name: ours, HIP's and CUDA's. Each returns an error code. Streams, events,
// modules, functions and graphs are opaque pointers, and CUDA's 64-bit addresses are passed as pointers.
#define HALOQ_COMMON_CALLS(X)                                                                               \
  X(init, hipInit, cuInit, unsigned flags)                                                                  \
  X(get_version, hipRuntimeGetVersion, cuDriverGetVersion, int* version)                                    \
  X(get_attribute, hipDeviceGetAttribute, cuDeviceGetAttribute, int* value, int attribute, int device)      \
  X(get_function, hipModuleGetFunction, cuModuleGetFunction, void** function, void* module,                 \
    const char* name)                                                                                       \
  X(launch_kernel, hipModuleLaunchKernel, cuLaunchKernel, void* function, unsigned x, unsigned y,           \
    unsigned z, unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,          \
    void* stream, void** parameters, void** extra)                                                          \
  X(create_stream, hipStreamCreateWithFlags, cuStreamCreate, void** stream, unsigned flags)                 \
  X(destroy_stream, hipStreamDestroy, cuStreamDestroy_v2, void* stream)                                     \
  X(wait_for_event, hipStreamWaitEvent, cuStreamWaitEvent, void* stream, void* event, unsigned flags)       \
  X(create_event, hipEventCreateWithFlags, cuEventCreate, void** event, unsigned flags)                     \
  X(destroy_event, hipEventDestroy, cuEventDestroy_v2, void* event)                                         \
  X(record_event, hipEventRecord, cuEventRecord, void* event, void* stream)                                 \
  X(query_event, hipEventQuery, cuEventQuery, void* event)                                                  \
  X(time_between, hipEventElapsedTime, cuEventElapsedTime, float* milliseconds, void* start, void* stop)    \
  X(allocate, hipMalloc, cuMemAlloc_v2, void** memory, std::size_t bytes)                                   \
  X(release, hipFree, cuMemFree_v2, void* memory)                                                           \
  X(allocate_host, hipHostMalloc, cuMemHostAlloc, void** memory, std::size_t bytes, unsigned flags)         \
  X(release_host, hipHostFree, cuMemFreeHost, void* memory)                                                 \
  X(register_host, hipHostRegister, cuMemHostRegister_v2, void* memory, std::size_t bytes, unsigned flags)  \
  X(unregister_host, hipHostUnregister, cuMemHostUnregister, void* memory)                                  \
  X(map_host, hipHostGetDevicePointer, cuMemHostGetDevicePointer_v2, void** device, void* host,             \
    unsigned flags)                                                                                         \
  X(begin_capture, hipStreamBeginCapture, cuStreamBeginCapture_v2, void* stream, int mode)                  \
  X(end_capture, hipStreamEndCapture, cuStreamEndCapture, void* stream, void** graph)                       \
  X(instantiate, hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, void** executable, void* graph, \
    unsigned long long flags)                                                                               \
  X(launch_graph, hipGraphLaunch, cuGraphLaunch, void* executable, void* stream)                            \
  X(destroy_graph, hipGraphDestroy, cuGraphDestroy, void* graph)                                            \
  X(destroy_executable, hipGraphExecDestroy, cuGraphExecDestroy, void* executable)

#define HALOQ_HIP_CALLS(X)                                    \
  X(hipDeviceGetByPCIBusId, int* device, const char* address) \
  X(hipSetDevice, int device)                                 \
  X(hipModuleLoadData, void** module, const void* image)      \
  X(hipMemcpyAsync, void* to, const void* from, std::size_t bytes, int kind, void* stream)

#define HALOQ_CUDA_CALLS(X)                                                                            \
  X(cuGetErrorString, int error, const char** text)                                                    \
  X(cuDeviceGetCount, int* count)                                                                      \
  X(cuDeviceGet, int* device, int ordinal)                                                             \
  X(cuDeviceGetUuid, void* uuid, int device)                                                           \
  X(cuDevicePrimaryCtxRetain, void** context, int device)                                              \
  X(cuCtxSetCurrent, void* context)                                                                    \
  X(cuModuleLoadDataEx, void** module, const void* image, unsigned count, int* options, void** values) \
  X(cuFuncGetAttribute, int* value, int attribute, void* function)                                     \
  X(cuFuncSetAttribute, void* function, int attribute, int value)                                      \
  X(cuLaunchKernelEx, const void* settings, void* function, void** parameters, void** extra)           \
  X(cuMemcpyHtoDAsync_v2, void* to, const void* from, std::size_t bytes, void* stream)                 \
  X(cuMemcpyDtoHAsync_v2, void* to, void* from, std::size_t bytes, void* stream)

namespace haloq::gpu {

constexpr int kErrorOutOfMemory = 2;
constexpr int kErrorNotReady = 600;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventWithoutTiming = 2;
constexpr unsigned kHostMapped = 2;  // in registering and in allocating
constexpr int kCaptureThreadLocal = 1;

// HIP's own.
constexpr int kHostToDevice = 1;
constexpr int kDeviceToHost = 2;
constexpr unsigned kRegisterCoarseGrained = 8;  // without it the GPU does not cache the memory
constexpr std::size_t kLaunchBuffer = 1, kLaunchBufferSize = 2, kLaunchEnd = 3;
constexpr int kHipComputeUnits = 63, kHipSharedBytes = 74;

// CUDA's own.
constexpr int kCudaComputeUnits = 16, kCudaMajor = 75, kCudaMinor = 76, kCudaSharedBytes = 97;
constexpr int kStaticSharedBytes = 1, kMostDynamicSharedBytes = 8;
constexpr int kJitErrorLog = 5, kJitErrorLogBytes = 6;
constexpr int kMayOverlapLastKernel = 6;

struct CudaLaunchAttribute {
  int kind;
  alignas(8) int value[16];
};

struct CudaLaunch {
  unsigned grid[3], threads[3], shared_bytes;
  void* stream;
  CudaLaunchAttribute* attributes;
  unsigned attribute_count;
};

enum class Vendor { Amd, Nvidia };

// The runtime or the GPU has failed, or has no memory left.
struct GpuError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A call that returns an error code, with its vendor's name for messages.
template <class... Parameters>
struct Call {
  int operator()(Parameters... arguments) const { return function(arguments...); }
  int (*function)(Parameters...) = nullptr;
  const char* name = "";
};

template <class>
struct CallOf;
template <class... Parameters>
struct CallOf<int(Parameters...)> {
  using type = Call<Parameters...>;
};

struct Grid {
  i64 x;
  i64 y = 1;
  i64 z = 1;
};

// How much of a kernel may run before the last one has ended. It then waits by itself, as Hopper's kernels
// do.
enum class Overlap { None, Start, Whole };

// One GPU, through its vendor's library. The library stays loaded: its threads outlive any use of it.
class Runtime {
 public:
  // `address` is a PCI address for AMD, and a UUID for NVIDIA.
  static std::unique_ptr<Runtime> open(Vendor vendor, const std::string& library, const std::string& address);
  virtual ~Runtime() = default;

  virtual std::string describe(int error) const = 0;
  // Each thread has its own current GPU.
  virtual int make_current() const = 0;
  // Throws. The image must outlive the module.
  virtual void* load_module(const std::string& image) const = 0;
  // Lets the function's launches take all the shared memory that its own variables leave.
  virtual int allow_shared_memory(void* function) const = 0;
  // The kernel has one parameter, of so many bytes.
  virtual int launch(void* function, Grid grid, unsigned threads, unsigned shared_bytes, Overlap overlap,
                     void* stream, const void* arguments, std::size_t bytes) const = 0;
  virtual int copy(void* to, const void* from, std::size_t bytes, int direction, void* stream) const = 0;

#define DECLARE(name, hip, cuda, ...) CallOf<int(__VA_ARGS__)>::type name;
  HALOQ_COMMON_CALLS(DECLARE)
#undef DECLARE

  Vendor vendor = Vendor::Amd;
  unsigned register_flags = kHostMapped;
  int compute_units = 0;
  int compute_capability = 0;  // 90 for NVIDIA's 9.0, and 0 for AMD
  int shared_bytes_limit = 0;  // of a workgroup, static and dynamic together
};

}  // namespace haloq::gpu
