// One GPU: its kernels, its queue of work and its memory.
#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "backend.h"
#include "gpu/kernels.h"
#include "gpu/runtime.h"

namespace haloq::gpu {

struct Grid {
  i64 x;
  i64 y = 1;
  i64 z = 1;
};

// After a fault or a stall every call throws GpuError: only a new process gets a sound GPU again.
// Buffers may be released on any thread, so calls take a lock.
class Device : public std::enable_shared_from_this<Device> {
 public:
  Device(const std::string& library, std::string code, const std::string& pci_address, double stall_seconds);
  ~Device();

  int runtime_version();

  std::shared_ptr<Buffer> allocate(i64 bytes);
  // The host's own pages, locked if the limit allows, which the GPU reads in place.
  std::shared_ptr<Buffer> allocate_registered(i64 bytes);
  // What the runtime can copy to and from without waiting. It has a `host` address only.
  std::shared_ptr<Buffer> allocate_staging(i64 bytes);

  template <class Arguments>
  void launch(const Kernel<Arguments>& kernel, Grid grid, const Arguments& arguments) {
    launch(kernel.name, kernel.threads, grid, &arguments, sizeof arguments);
  }
  void copy(void* to, const void* from, i64 bytes, int direction);

  i64 fence();
  bool reached(i64 fence);
  void wait(i64 fence);

  // The GPU's own time for the work queued between the two calls.
  void start_timer();
  double stop_timer();

 private:
  struct Fence {
    i64 number;
    void* event;
  };
  using Lock = std::unique_lock<std::recursive_mutex>;

  Lock enter();
  void check(int error, const char* call);
  void check_allocation(int error, const char* call, i64 bytes);
  [[noreturn]] void fail(const std::string& why);
  void launch(const char* name, i32 threads, Grid grid, const void* arguments, std::size_t bytes);
  void count_queued();
  bool retire_oldest();
  bool drain() noexcept;
  template <class Release>
  std::shared_ptr<Buffer> adopt(void* data, void* host, Release release);

  const Runtime hip_;
  const std::string code_;  // the runtime may read it for as long as the module is loaded
  const std::chrono::duration<double> stall_;
  std::recursive_mutex mutex_;
  std::string failure_;
  int ordinal_ = 0;
  void* module_ = nullptr;
  void* stream_ = nullptr;
  void* timer_[2] = {};
  std::unordered_map<const char*, void*> functions_;
  std::deque<Fence> pending_;
  std::vector<void*> spare_events_;
  i64 last_fence_ = 0;
  i64 queued_since_fence_ = 0;
};

}  // namespace haloq::gpu
