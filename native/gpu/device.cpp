#include "gpu/device.h"

#include <sys/mman.h>

#include <algorithm>
#include <stdexcept>
#include <thread>

#define CALL(name, ...) check(hip_.name(__VA_ARGS__), #name)

namespace haloq::gpu {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A stall is a fence that does not come, so fences must be frequent. The queue is kept short enough that a
// launch never blocks inside the runtime, where no deadline could end it.
constexpr i64 kWorkPerFence = 64;
constexpr std::size_t kMostPendingFences = 16;

std::size_t whole_pages(i64 bytes) { return (std::max<i64>(bytes, 1) + 4095) / 4096 * 4096; }

}  // namespace

Device::Device(const std::string& library, std::string code, const std::string& pci_address,
               double stall_seconds)
    : hip_(library), code_(std::move(code)), stall_(stall_seconds) {
  CALL(hipInit, 0);
  CALL(hipDeviceGetByPCIBusId, &ordinal_, pci_address.c_str());
  const Lock lock = enter();
  CALL(hipModuleLoadData, &module_, code_.data());
  CALL(hipStreamCreateWithFlags, &stream_, kStreamNonBlocking);
  for (void*& event : timer_) CALL(hipEventCreate, &event);
}

Device::~Device() {
  if (!drain()) return;
  for (void* event : spare_events_) hip_.hipEventDestroy(event);
  for (void* event : timer_) hip_.hipEventDestroy(event);
  hip_.hipStreamDestroy(stream_);
  hip_.hipModuleUnload(module_);
}

int Device::runtime_version() {
  const Lock lock = enter();
  int version = 0;
  CALL(hipRuntimeGetVersion, &version);
  return version;
}

// ---- Errors

Device::Lock Device::enter() {
  Lock lock(mutex_);
  if (!failure_.empty()) throw GpuError(failure_);
  CALL(hipSetDevice, ordinal_);  // each thread has its own current device
  return lock;
}

void Device::check(int error, const char* call) {
  if (error) fail(std::string("the GPU failed in ") + call + ": " + hip_.hipGetErrorString(error));
}

void Device::check_allocation(int error, const char* call, i64 bytes) {
  if (error == 0) return;
  throw GpuError("the GPU did not give " + std::to_string(bytes) + " bytes (" + call + ": " +
                 hip_.hipGetErrorString(error) + "). `haloq doctor` shows its memory limit");
}

void Device::fail(const std::string& why) {
  failure_ = why;
  throw GpuError(why);
}

// ---- Memory

// Whether all queued work has finished. If not, its memory must never be released: that would block.
bool Device::drain() noexcept {
  try {
    wait(fence());
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

template <class Release>
std::shared_ptr<Buffer> Device::adopt(void* data, void* host, Release release) {
  std::shared_ptr<Buffer> buffer(new Buffer, [device = shared_from_this(), release](Buffer* gone) {
    if (const Lock lock(device->mutex_); device->drain()) release(device->hip_);
    delete gone;
  });
  buffer->data = static_cast<u8*>(data);
  buffer->host = static_cast<u8*>(host);
  return buffer;
}

std::shared_ptr<Buffer> Device::allocate(i64 bytes) {
  const Lock lock = enter();
  void* data = nullptr;
  check_allocation(hip_.hipMalloc(&data, std::max<i64>(bytes, 1)), "hipMalloc", bytes);
  return adopt(data, nullptr, [data](const Runtime& hip) { hip.hipFree(data); });
}

std::shared_ptr<Buffer> Device::allocate_staging(i64 bytes) {
  const Lock lock = enter();
  void* host = nullptr;
  check_allocation(hip_.hipHostMalloc(&host, bytes, 0), "hipHostMalloc", bytes);
  return adopt(nullptr, host, [host](const Runtime& hip) { hip.hipHostFree(host); });
}

std::shared_ptr<Buffer> Device::allocate_registered(i64 bytes) {
  const Lock lock = enter();
  const std::size_t size = whole_pages(bytes);
  void* host = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (host == MAP_FAILED) throw GpuError("the system did not give " + std::to_string(size) + " bytes");
  madvise(host, size, MADV_HUGEPAGE);
  madvise(host, size, MADV_DONTFORK);
  mlock(host, size);  // needed only where there is swap, and then the opener has checked the limit
  if (const int error = hip_.hipHostRegister(host, size, kRegisterMapped | kRegisterCoarseGrained)) {
    munmap(host, size);
    check_allocation(error, "hipHostRegister", bytes);
  }
  void* data = nullptr;
  CALL(hipHostGetDevicePointer, &data, host, 0);
  return adopt(data, host, [host, size](const Runtime& hip) {
    if (hip.hipHostUnregister(host) == 0) munmap(host, size);
  });
}

// ---- The queue

void Device::launch(const char* name, i32 threads, Grid grid, const void* arguments, std::size_t bytes) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  if (grid.x * threads >= i64{1} << 32 || grid.y > 65535 || grid.z > 65535) {
    throw std::invalid_argument(std::string("the operands are too large for the GPU kernel ") + name);
  }
  const Lock lock = enter();
  void*& function = functions_[name];
  if (!function) CALL(hipModuleGetFunction, &function, module_, name);
  void* extra[] = {reinterpret_cast<void*>(kLaunchBuffer), const_cast<void*>(arguments),
                   reinterpret_cast<void*>(kLaunchBufferSize), &bytes, reinterpret_cast<void*>(kLaunchEnd)};
  CALL(hipModuleLaunchKernel, function, grid.x, grid.y, grid.z, threads, 1, 1, 0, stream_, nullptr, extra);
  count_queued();
}

void Device::copy(void* to, const void* from, i64 bytes, int direction) {
  const Lock lock = enter();
  CALL(hipMemcpyAsync, to, from, bytes, direction, stream_);
  count_queued();
}

void Device::count_queued() {
  if (++queued_since_fence_ >= kWorkPerFence) wait(fence() - kMostPendingFences);
}

i64 Device::fence() {
  const Lock lock = enter();
  if (queued_since_fence_ == 0) return last_fence_;
  if (spare_events_.empty()) CALL(hipEventCreate, &spare_events_.emplace_back());
  CALL(hipEventRecord, spare_events_.back(), stream_);
  pending_.push_back({++last_fence_, spare_events_.back()});
  spare_events_.pop_back();
  queued_since_fence_ = 0;
  return last_fence_;
}

bool Device::retire_oldest() {
  const int state = hip_.hipEventQuery(pending_.front().event);
  if (state == kErrorNotReady) return false;
  check(state, "queued work");
  spare_events_.push_back(pending_.front().event);
  pending_.pop_front();
  return true;
}

bool Device::reached(i64 fence) {
  const Lock lock = enter();
  while (!pending_.empty() && pending_.front().number <= fence) {
    if (!retire_oldest()) return false;
  }
  return true;
}

void Device::wait(i64 fence) {
  const Lock lock = enter();
  while (!pending_.empty() && pending_.front().number <= fence) {
    const auto start = Clock::now();
    // The time is read before the query, so a process that was suspended does not blame the GPU.
    for (auto waited = Clock::duration(); !retire_oldest(); waited = Clock::now() - start) {
      if (waited > stall_) {
        fail("the GPU stalled: it made no progress for " + std::to_string(i64(stall_.count())) + " s");
      }
      waited < 1ms ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
    }
  }
}

void Device::start_timer() {
  const Lock lock = enter();
  CALL(hipEventRecord, timer_[0], stream_);
}

double Device::stop_timer() {
  const Lock lock = enter();
  CALL(hipEventRecord, timer_[1], stream_);
  ++queued_since_fence_;
  wait(fence());
  float milliseconds = 0;
  CALL(hipEventElapsedTime, &milliseconds, timer_[0], timer_[1]);
  return milliseconds / 1e3;
}

}  // namespace haloq::gpu
