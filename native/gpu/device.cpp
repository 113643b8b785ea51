// Opening a GPU, its errors and its memory.
#include "gpu/device.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <tuple>

namespace haloq::gpu {
namespace {

std::atomic<u64> devices_opened = 0;
thread_local u64 current_device = 0;

std::size_t whole_pages(i64 bytes) { return (std::max<i64>(bytes, 1) + 4095) / 4096 * 4096; }

// Once for each process, because a driver may take half a minute to compile the kernels.
void* load_once(const Runtime& runtime, const std::string& library, const std::string& address,
                const std::string& code) {
  static std::mutex mutex;
  static auto& modules = *new std::map<std::tuple<std::string, std::string, std::string>, void*>;
  const std::lock_guard lock(mutex);
  auto& [key, module] = *modules.try_emplace({library, address, code}).first;
  if (!module) module = runtime.load_module(std::get<2>(key));
  return module;
}

}  // namespace

Device::Device(Vendor vendor, const std::string& library, const std::string& code, const std::string& address,
               double stall_seconds)
    : runtime_(Runtime::open(vendor, library, address)), stall_(stall_seconds), identity_(++devices_opened) {
  const Lock lock = enter();
  module_ = load_once(*runtime_, library, address, code);
  for (Queue* queue : {&work_, &transfers_}) {
    HALOQ_CALL_RUNTIME(create_stream, &queue->stream, kStreamNonBlocking);
  }
}

Device::~Device() {
  if (!drain()) return;
  for (void* event : spare_events_) runtime_->destroy_event(event);
  for (void* event : spare_timing_events_) runtime_->destroy_event(event);
  for (Queue* queue : {&work_, &transfers_}) runtime_->destroy_stream(queue->stream);
}

int Device::runtime_version() {
  const Lock lock = enter();
  int version = 0;
  HALOQ_CALL_RUNTIME(get_version, &version);
  return version;
}

Counts Device::counts() {
  const Lock lock = enter();
  return counts_;
}

// ---- Errors

Device::Lock Device::enter(bool queues_all) {
  Lock lock(mutex_);
  if (!failure_.empty()) throw GpuError(failure_);
  if (current_device != identity_) {
    check(runtime_->make_current(), "choosing the device");
    current_device = identity_;
  }
  if (queues_all) {
    end_fusion();
    while (!postponed_.empty()) queue_next_postponed();
    unfinished_.clear();
  }
  return lock;
}

void Device::check(int error, const char* call) {
  if (error) fail(std::string("the GPU failed in ") + call + ": " + runtime_->describe(error));
}

void Device::check_allocation(int error, const char* call, i64 bytes) {
  if (error == 0) return;
  throw GpuError("the GPU did not give " + std::to_string(bytes) + " bytes (" + call + ": " +
                 runtime_->describe(error) + "). `haloq doctor` shows its memory limit");
}

void Device::fail(const std::string& why) {
  failure_ = why;
  throw GpuError(why);
}

// ---- Memory

template <class Release>
std::shared_ptr<Buffer> Device::adopt(void* data, void* host, Release release) {
  std::shared_ptr<Buffer> buffer(new Buffer, [device = shared_from_this(), release](Buffer* gone) {
    if (const Lock lock(device->mutex_); device->drain()) release(*device->runtime_);
    delete gone;
  });
  buffer->data = static_cast<u8*>(data);
  buffer->host = static_cast<u8*>(host);
  return buffer;
}

std::shared_ptr<Buffer> Device::allocate(i64 bytes) {
  const Lock lock = enter();
  void* data = nullptr;
  // NVIDIA's products read weights in aligned pieces of 16 bytes.
  const i64 size = vendor() == Vendor::Nvidia ? 16 * tiles(bytes, 16) : bytes;
  check_allocation(runtime_->allocate(&data, std::max<i64>(size, 1)), runtime_->allocate.name, bytes);
  return adopt(data, nullptr, [data](const Runtime& runtime) { runtime.release(data); });
}

std::shared_ptr<Buffer> Device::allocate_staging(i64 bytes) {
  const Lock lock = enter();
  void *host = nullptr, *data = nullptr;
  check_allocation(runtime_->allocate_host(&host, whole_pages(bytes), kHostMapped),
                   runtime_->allocate_host.name, bytes);
  HALOQ_CALL_RUNTIME(map_host, &data, host, 0);
  return adopt(data, host, [host](const Runtime& runtime) { runtime.release_host(host); });
}

std::shared_ptr<Buffer> Device::allocate_registered(i64 bytes) {
  const Lock lock = enter();
  const std::size_t size = whole_pages(bytes);
  void* host = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (host == MAP_FAILED) throw GpuError("the system did not give " + std::to_string(size) + " bytes");
  madvise(host, size, MADV_HUGEPAGE);
  madvise(host, size, MADV_DONTFORK);
  // AMD's driver lets registered pages swap. Where there is swap, the opener has checked the limit.
  if (vendor() == Vendor::Amd) mlock(host, size);
  if (const int error = runtime_->register_host(host, size, runtime_->register_flags)) {
    munmap(host, size);
    check_allocation(error, runtime_->register_host.name, bytes);
  }
  void* data = nullptr;
  HALOQ_CALL_RUNTIME(map_host, &data, host, 0);
  return adopt(data, host, [host, size](const Runtime& runtime) {
    if (runtime.unregister_host(host) == 0) munmap(host, size);
  });
}

}  // namespace haloq::gpu
