// A stand-in for libamdhip64. Queued work runs as late as it may: only when an event is asked about twice,
// and then only up to that event. Nothing else waits, not even a release of memory.
#include "gpu/runtime.h"

#include <elf.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <list>
#include <mutex>
#include <utility>

#include "runtime/injection.h"
#include "runtime/memory.h"

namespace fake_gpu {
namespace {

using namespace haloq::gpu;

constexpr int kInvalidValue = 1, kNoDevice = 100, kInvalidDevice = 101, kInvalidImage = 200, kNotFound = 500,
              kLaunchFailure = 719;

struct Stream {
  std::deque<std::function<void()>> work;
  int error = 0;    // kErrorNotReady while it hangs
  float clock = 0;  // one millisecond for each launch, so that tests do not depend on the host's speed
};

struct Event {
  Stream* stream = nullptr;
  bool asked = false;
  int records_queued = 0;
  float time = 0;
};

struct NamedFunction {
  std::string name;
  Function run;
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

std::mutex mutex;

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

}  // namespace

void fault(const std::string& why) {
  std::fprintf(stderr, "fake GPU fault: %s\n", why.c_str());
  std::abort();
}

#pragma GCC visibility push(default)
extern "C" {

// A definition that differs from the host's prototype does not compile.
#define DECLARE(name, ...) int name(__VA_ARGS__);
HALOQ_HIP_CALLS(DECLARE)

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

int hipRuntimeGetVersion(int* version) { return *version = 0; }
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

int hipModuleUnload(void* module) {
  delete static_cast<Module*>(module);
  return 0;
}

int hipModuleGetFunction(void** function, void* handle, const char* name) {
  Module& module = *static_cast<Module*>(handle);
  const Function run = find_function(module.image, name);
  if (!run) return kNotFound;
  *function = &module.functions.emplace_back(name, run);
  return 0;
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
  if (!x || !y || !z || threads_y != 1 || threads_z != 1 || shared_bytes || bytes > 4096)
    return kInvalidValue;
  Stream& stream = *static_cast<Stream*>(queue);
  stream.work.push_back(
      [&stream, handle, launch = Launch{{x, y, z}, threads_x, {arguments, arguments + bytes}}] {
        execute(stream, *static_cast<NamedFunction*>(handle), launch);
      });
  return 0;
}

int hipMemcpyAsync(void* to, const void* from, std::size_t bytes, int direction, void* stream) {
  static_cast<Stream*>(stream)->work.push_back([=] {
    require_region(to, bytes, direction == kDeviceToHost);
    require_region(from, bytes, direction == kHostToDevice);
    std::memcpy(to, from, bytes);
  });
  return status(direction == kHostToDevice || direction == kDeviceToHost);
}

int hipStreamCreateWithFlags(void** stream, unsigned) { return status((*stream = new Stream)); }
int hipEventCreate(void** event) { return status((*event = new Event)); }

int hipStreamDestroy(void* stream) {
  delete static_cast<Stream*>(stream);
  return 0;
}

int hipEventDestroy(void* event) {
  delete static_cast<Event*>(event);
  return 0;
}

int hipEventRecord(void* handle, void* stream) {
  Event& event = *static_cast<Event*>(handle);
  event = {static_cast<Stream*>(stream), false, event.records_queued + 1};
  event.stream->work.push_back([&event] {
    --event.records_queued;
    event.time = event.stream->clock;
  });
  return 0;
}

int hipEventQuery(void* handle) {
  const std::lock_guard lock(mutex);
  Event& event = *static_cast<Event*>(handle);
  if (event.records_queued && !std::exchange(event.asked, true)) return kErrorNotReady;
  for (; event.records_queued; event.stream->work.pop_front()) {
    if (event.stream->error) return event.stream->error;
    event.stream->work.front()();
  }
  return 0;
}

int hipEventElapsedTime(float* milliseconds, void* start, void* stop) {
  const Event &first = *static_cast<Event*>(start), &last = *static_cast<Event*>(stop);
  *milliseconds = last.time - first.time;
  return first.records_queued || last.records_queued ? kErrorNotReady : 0;
}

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
  return status(!injected("no-register") && flags & kRegisterMapped &&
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
  if (injected("stale-arena")) stale = {host, *device = allocate(region->bytes, Kind::Device), region->bytes};
  return 0;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace fake_gpu
