// A stand-in for libamdhip64 and libcuda. Queued work runs as late as it may: only when an event is asked
// about twice or another queue needs it, and then only up to that event. Nothing else waits, not even a
// release of memory. With the fault `eager-transfers`, a queue of copies alone runs as early as it may.
#include "gpu/runtime.h"

#include <elf.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

#include "runtime/injection.h"
#include "runtime/memory.h"

namespace fake_gpu {
namespace {

using namespace haloq::gpu;

constexpr int kInvalidValue = 1, kNoDevice = 100, kInvalidDevice = 101, kInvalidImage = 200,
              kInvalidContext = 201, kInvalidPtx = 218, kNotFound = 500, kLaunchFailure = 719;

using Work = std::vector<std::function<void()>>;

struct Stream {
  std::deque<std::function<void()>> work;
  u64 done = 0;
  bool computes = false;
  std::size_t unfinished = 0;  // the last pieces of work, if they are launches that may run side by side
  std::unique_ptr<Work> captured;
  int error = 0;    // kErrorNotReady while it hangs
  float clock = 0;  // one millisecond for each launch, so that tests do not depend on the host's speed

  u64 end() const { return done + work.size(); }

  int run_until(u64 position) {
    for (; done < position && !error; ++done) {
      const std::function<void()> next = std::move(work.front());
      work.pop_front();
      next();
    }
    return done < position ? error : 0;
  }
};

struct Event {
  Stream* stream = nullptr;
  u64 position = 0;
  bool timed = false;
  bool asked = false;
  float time = 0;

  bool queued() const { return stream && stream->done < position; }
};

struct NamedFunction {
  std::string name;
  Function run;
  unsigned most_shared_bytes = 0;
};

struct Module {
  std::vector<u8> image;
  std::list<NamedFunction> functions;
};

// With the fault `stale-arena`, the GPU sees registered memory as it was at the first launch.
struct StaleView {
  void* host = nullptr;
  void* device = nullptr;
  u64 bytes_to_copy = 0;
} stale;

#ifdef FAKE_HOPPER
constexpr int kCudaShared = 232448;
#else
constexpr int kCudaShared = 101376;
#endif
constexpr int kHipShared = 65536;

std::mutex mutex;
thread_local bool has_context = false;  // CUDA's, which each thread must make current

int status(bool good) { return good ? 0 : kInvalidValue; }

int allocate_or_fail(void** memory, u64 bytes, Kind kind) {
  *memory = injected("allocation") ? nullptr : allocate(bytes, kind);
  return *memory ? 0 : kErrorOutOfMemory;
}

bool reads_registered_memory(const Launch& launch) {
  for (std::size_t i = 0; i + 8 <= launch.arguments.size(); i += 8) {
    const Region* region = find_region(*reinterpret_cast<const u64*>(&launch.arguments[i]), 1);
    if (region && region->kind == Kind::Registered) return true;
  }
  return false;
}

void execute(Stream& stream, const NamedFunction& function, const Launch& launch) {
  if (injected("abort")) fault("an injected fault");
  if (injected("hang")) stream.error = kErrorNotReady;
  if (injected("error")) stream.error = kLaunchFailure;
  if (stream.error || injected("skip:" + function.name)) return;
  if (stale.bytes_to_copy) std::memcpy(stale.device, stale.host, std::exchange(stale.bytes_to_copy, 0));
  stream.clock += injected("slow-arena") && reads_registered_memory(launch) ? 4 : 1;
  function.run(launch);
}

void require_region(const void* pointer, u64 bytes, bool on_host) {
  const Region* region = find_region(reinterpret_cast<u64>(pointer), bytes);
  if (!region) fault("a copy names memory that is unknown or released");
  if (on_host && region->kind == Kind::Device) fault("a copy takes the GPU's memory for the host's");
}

int find(void** function, void* handle, const char* name, unsigned most_shared_bytes) {
  Module& module = *static_cast<Module*>(handle);
  const Function run = find_function(module.image, name);
  if (!run) return kNotFound;
  *function = &module.functions.emplace_back(name, run, most_shared_bytes);
  return 0;
}

int enqueue(void* handle, void* queue, Launch launch) {
  const NamedFunction& function = *static_cast<NamedFunction*>(handle);
  const auto [x, y, z] = launch.grid;
  if (!x || !y || !z || launch.shared_bytes > function.most_shared_bytes || launch.arguments.size() > 4096) {
    return kInvalidValue;
  }
  Stream& stream = *static_cast<Stream*>(queue);
  stream.computes = true;
  stream.unfinished = 1;
  const auto run = [&stream, &function, launch] { execute(stream, function, launch); };
  stream.captured ? stream.captured->push_back(run) : stream.work.push_back(run);
  return 0;
}

}  // namespace

std::map<std::string, std::size_t>& parameter_bytes() {
  static std::map<std::string, std::size_t> sizes;
  return sizes;
}

void fault(const std::string& why) {
  std::fprintf(stderr, "fake GPU fault: %s\n", why.c_str());
  std::abort();
}

#pragma GCC visibility push(default)
extern "C" {

// A definition that differs from the host's prototype does not compile.
#define DECLARE(name, ...) int name(__VA_ARGS__);
#define DECLARE_BOTH(name, hip, cuda, ...) DECLARE(hip, __VA_ARGS__) DECLARE(cuda, __VA_ARGS__)
HALOQ_COMMON_CALLS(DECLARE_BOTH)
HALOQ_HIP_CALLS(DECLARE)
HALOQ_CUDA_CALLS(DECLARE)

// ---- HIP

const char* hipGetErrorString(int error) {
  switch (error) {
    case kErrorOutOfMemory:
      return "out of memory";
    case kNoDevice:
      return "no ROCm-capable device is detected";
    case kLaunchFailure:
      return "unspecified launch failure";
    default:
      return "invalid argument";
  }
}

int hipInit(unsigned) { return injected("no-device") ? kNoDevice : 0; }

int hipRuntimeGetVersion(int* version) {
  *version = injected("old-runtime") ? 70253211 : 0;
  return 0;
}

int hipSetDevice(int device) { return device == 0 ? 0 : kInvalidDevice; }

int hipDeviceGetByPCIBusId(int* device, const char* address) {
  *device = 0;
  return status(std::strcmp(address, "0000:c5:00.0") == 0);
}

int hipModuleLoadData(void** module, const void* image) {
  const auto& header = *static_cast<const Elf64_Ehdr*>(image);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_machine != EM_AMDGPU)
    return kInvalidImage;
  const u8* bytes = static_cast<const u8*>(image);
  *module = new Module{{bytes, bytes + header.e_shoff + header.e_shnum * header.e_shentsize}, {}};
  return 0;
}

int hipDeviceGetAttribute(int* value, int attribute, int) {
  return status((*value = attribute == kHipComputeUnits  ? 20
                          : attribute == kHipSharedBytes ? kHipShared
                                                         : 0));
}

int hipModuleGetFunction(void** function, void* module, const char* name) {
  return find(function, module, name, kHipShared);
}

int hipModuleLaunchKernel(void* handle, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                          unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void* queue,
                          void** parameters, void** extra) {
  const auto word = [&](int i) { return reinterpret_cast<std::size_t>(extra[i]); };
  if (parameters || word(0) != kLaunchBuffer || word(2) != kLaunchBufferSize || word(4) != kLaunchEnd) {
    return kInvalidValue;
  }
  const u8* arguments = static_cast<const u8*>(extra[1]);
  const std::size_t bytes = *static_cast<std::size_t*>(extra[3]);
  if (threads_y != 1 || threads_z != 1) return kInvalidValue;
  return enqueue(handle, queue, {{x, y, z}, threads_x, {arguments, arguments + bytes}, shared_bytes});
}

int hipMemcpyAsync(void* to, const void* from, std::size_t bytes, int direction, void* queue) {
  Stream& stream = *static_cast<Stream*>(queue);
  stream.work.push_back([=] {
    require_region(to, bytes, direction == kDeviceToHost);
    require_region(from, bytes, direction == kHostToDevice);
    std::memcpy(to, from, bytes);
  });
  if (!stream.computes && injected("eager-transfers")) stream.run_until(stream.end());
  return status(!stream.captured && (direction == kHostToDevice || direction == kDeviceToHost));
}

int hipStreamCreateWithFlags(void** stream, unsigned) { return status((*stream = new Stream)); }

int hipEventCreateWithFlags(void** event, unsigned flags) {
  return status((*event = new Event{.timed = !(flags & kEventWithoutTiming)}));
}

int hipStreamDestroy(void* stream) {
  delete static_cast<Stream*>(stream);
  return 0;
}

int hipEventDestroy(void* event) {
  delete static_cast<Event*>(event);
  return 0;
}

int hipEventRecord(void* handle, void* queue) {
  Event& event = *static_cast<Event*>(handle);
  Stream& stream = *static_cast<Stream*>(queue);
  stream.work.push_back([&event, &stream] { event.time = stream.clock; });
  stream.unfinished = 0;
  event = {&stream, stream.end(), event.timed};
  return status(!stream.captured);
}

int hipEventQuery(void* handle) {
  const std::lock_guard lock(mutex);
  Event& event = *static_cast<Event*>(handle);
  if (!event.queued()) return 0;
  return std::exchange(event.asked, true) ? event.stream->run_until(event.position) : kErrorNotReady;
}

int hipStreamWaitEvent(void* queue, void* handle, unsigned) {
  Stream& stream = *static_cast<Stream*>(queue);
  const Event event = *static_cast<Event*>(handle);
  if (injected("no-order")) return 0;
  stream.work.push_back([&stream, event] { stream.error = event.stream->run_until(event.position); });
  return status(event.stream && !stream.captured);
}

int hipEventElapsedTime(float* milliseconds, void* start, void* stop) {
  const Event &first = *static_cast<Event*>(start), &last = *static_cast<Event*>(stop);
  *milliseconds = last.time - first.time;
  return first.queued() || last.queued() ? kErrorNotReady : status(first.timed && last.timed);
}

int hipStreamBeginCapture(void* stream, int mode) {
  const bool was_idle = !std::exchange(static_cast<Stream*>(stream)->captured, std::make_unique<Work>());
  return status(was_idle && mode == kCaptureThreadLocal);
}

int hipStreamEndCapture(void* stream, void** graph) {
  return status((*graph = static_cast<Stream*>(stream)->captured.release()));
}

int hipGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long) {
  return status((*executable = new Work(*static_cast<Work*>(graph))));
}

int hipGraphLaunch(void* executable, void* stream) {
  for (const auto& run : *static_cast<Work*>(executable)) static_cast<Stream*>(stream)->work.push_back(run);
  return 0;
}

int hipGraphDestroy(void* graph) {
  delete static_cast<Work*>(graph);
  return 0;
}

int hipGraphExecDestroy(void* executable) { return hipGraphDestroy(executable); }

int hipMalloc(void** memory, std::size_t bytes) {
  const std::lock_guard lock(mutex);
  return allocate_or_fail(memory, bytes, Kind::Device);
}

int hipHostMalloc(void** memory, std::size_t bytes, unsigned) {
  const std::lock_guard lock(mutex);
  return allocate_or_fail(memory, bytes, Kind::Pinned);
}

int hipFree(void* memory) {
  const std::lock_guard lock(mutex);
  return status(release(memory, Kind::Device));
}

int hipHostFree(void* memory) {
  const std::lock_guard lock(mutex);
  return status(release(memory, Kind::Pinned));
}

int hipHostRegister(void* memory, std::size_t bytes, unsigned flags) {
  const std::lock_guard lock(mutex);
  if (injected("allocation")) return kErrorOutOfMemory;
  return status(!injected("no-register") && flags & kHostMapped &&
                add_region(memory, bytes, Kind::Registered));
}

int hipHostUnregister(void* memory) {
  const std::lock_guard lock(mutex);
  if (memory == stale.host) release(std::exchange(stale, {}).device, Kind::Device);
  return status(remove_region(memory, Kind::Registered));
}

int hipHostGetDevicePointer(void** device, void* host, unsigned) {
  const std::lock_guard lock(mutex);
  const Region* region = find_region(reinterpret_cast<u64>(host), 1);
  if (!region) return kInvalidValue;
  *device = host;
  if (region->kind == Kind::Registered && injected("stale-arena"))
    stale = {host, *device = allocate(region->bytes, Kind::Device), region->bytes};
  return 0;
}

// ---- CUDA, where it differs

#define IN_CONTEXT(call) (has_context ? call : kInvalidContext)

int cuGetErrorString(int error, const char** text) {
  *text = error == kNoDevice ? "no CUDA-capable device is detected" : hipGetErrorString(error);
  return 0;
}

int cuInit(unsigned flags) { return hipInit(flags); }
int cuDriverGetVersion(int* version) { return status((*version = 13000)); }
int cuDeviceGetCount(int* count) { return status((*count = 2)); }
int cuDeviceGet(int* device, int ordinal) { return status((*device = ordinal) < 2); }

// In the other order than NVML's.
int cuDeviceGetUuid(void* uuid, int device) {
  for (int i = 0; i < 16; ++i) static_cast<u8*>(uuid)[i] = i ? i * 17 : 1 - device;
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  const std::map<int, int> known = {
      {kCudaComputeUnits, 20}, {kCudaMajor, 8}, {kCudaMinor, 9}, {kCudaSharedBytes, kCudaShared}};
  return status(known.contains(attribute) && (*value = known.at(attribute)));
}

int cuDevicePrimaryCtxRetain(void** context, int) { return status((*context = &mutex)); }
int cuCtxSetCurrent(void* context) { return status((has_context = context == &mutex)); }

int cuModuleLoadDataEx(void** module, const void*, unsigned count, int* options, void** values) {
  if (count != 2 || options[0] != kJitErrorLog || options[1] != kJitErrorLogBytes) return kInvalidValue;
  if (!injected("compile")) return IN_CONTEXT(status((*module = new Module)));
  std::snprintf(static_cast<char*>(values[0]), reinterpret_cast<std::size_t>(values[1]), "ptxas: no good");
  return kInvalidPtx;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  return IN_CONTEXT(find(function, module, name, 48 << 10));
}

int cuFuncGetAttribute(int* value, int attribute, void*) {
  *value = 0;
  return status(attribute == kStaticSharedBytes);
}

int cuFuncSetAttribute(void* function, int attribute, int value) {
  static_cast<NamedFunction*>(function)->most_shared_bytes = value;
  return status(attribute == kMostDynamicSharedBytes && value <= kCudaShared);
}

int cuLaunchKernel(void* function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                   unsigned threads_z, unsigned shared_bytes, void* stream, void** parameters, void** extra) {
  if (!parameters || extra || threads_y != 1 || threads_z != 1) return kInvalidValue;
  const u8* first = static_cast<const u8*>(parameters[0]);
  const u8* last = first + parameter_bytes().at(static_cast<NamedFunction*>(function)->name);
  return IN_CONTEXT(enqueue(function, stream, {{x, y, z}, threads_x, {first, last}, shared_bytes}));
}

int cuLaunchKernelEx(const void* settings, void* function, void** parameters, void** extra) {
  const auto& [grid, threads, shared_bytes, stream, attributes, count] =
      *static_cast<const CudaLaunch*>(settings);
  if (count != 1 || attributes->kind != kMayOverlapLastKernel) return kInvalidValue;
  Stream& own = *static_cast<Stream*>(stream);
  const std::size_t passed = shared_bytes % 2 ? own.unfinished : 0;
  const int error = cuLaunchKernel(function, grid[0], grid[1], grid[2], threads[0], threads[1], threads[2],
                                   shared_bytes & ~1u, stream, parameters, extra);
  if (error) return error;
  // A launch that may run beside others runs before them, which shows if it had needed them.
  const auto put_first = [&](auto& work) {
    std::rotate(work.end() - 1 - std::min(passed, work.size() - 1), work.end() - 1, work.end());
  };
  own.captured ? put_first(*own.captured) : put_first(own.work);
  own.unfinished = passed + 1;
  return 0;
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, std::size_t bytes, void* stream) {
  return IN_CONTEXT(hipMemcpyAsync(to, from, bytes, kHostToDevice, stream));
}

int cuMemcpyDtoHAsync_v2(void* to, void* from, std::size_t bytes, void* stream) {
  return IN_CONTEXT(hipMemcpyAsync(to, from, bytes, kDeviceToHost, stream));
}

int cuMemHostRegister_v2(void* memory, std::size_t bytes, unsigned flags) {
  return flags == kHostMapped ? IN_CONTEXT(hipHostRegister(memory, bytes, flags)) : kInvalidValue;
}

int cuStreamCreate(void** out, unsigned flags) { return IN_CONTEXT(hipStreamCreateWithFlags(out, flags)); }
int cuStreamDestroy_v2(void* stream) { return IN_CONTEXT(hipStreamDestroy(stream)); }
int cuStreamWaitEvent(void* stream, void* event, unsigned) { return hipStreamWaitEvent(stream, event, 0); }
int cuEventCreate(void** event, unsigned flags) { return IN_CONTEXT(hipEventCreateWithFlags(event, flags)); }
int cuEventDestroy_v2(void* event) { return hipEventDestroy(event); }
int cuEventRecord(void* event, void* stream) { return IN_CONTEXT(hipEventRecord(event, stream)); }
int cuEventQuery(void* event) { return hipEventQuery(event); }
int cuEventElapsedTime(float* time, void* start, void* stop) {
  return hipEventElapsedTime(time, start, stop);
}
int cuMemAlloc_v2(void** memory, std::size_t bytes) { return IN_CONTEXT(hipMalloc(memory, bytes)); }
int cuMemFree_v2(void* memory) { return IN_CONTEXT(hipFree(memory)); }
int cuMemHostAlloc(void** out, std::size_t bytes, unsigned) {
  return IN_CONTEXT(hipHostMalloc(out, bytes, 0));
}
int cuMemFreeHost(void* memory) { return IN_CONTEXT(hipHostFree(memory)); }
int cuMemHostUnregister(void* memory) { return IN_CONTEXT(hipHostUnregister(memory)); }
int cuMemHostGetDevicePointer_v2(void** out, void* host, unsigned) {
  return hipHostGetDevicePointer(out, host, 0);
}
int cuStreamBeginCapture_v2(void* stream, int mode) { return hipStreamBeginCapture(stream, mode); }
int cuStreamEndCapture(void* stream, void** graph) { return hipStreamEndCapture(stream, graph); }
int cuGraphLaunch(void* executable, void* stream) { return IN_CONTEXT(hipGraphLaunch(executable, stream)); }
int cuGraphDestroy(void* graph) { return hipGraphDestroy(graph); }
int cuGraphExecDestroy(void* executable) { return hipGraphExecDestroy(executable); }

int cuGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long flags) {
  return hipGraphInstantiateWithFlags(executable, graph, flags);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace fake_gpu
