// One GPU: its kernels, its memory, and its two queues, for work and for transfers.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "backend.h"
#include "gpu/kernels.h"
#include "gpu/row_fusion.h"
#include "gpu/runtime.h"

namespace haloq::gpu {

// Since the device was opened.
struct Counts {
  i64 launches = 0;  // of single kernels
  i64 overlaps = 0;  // those of them that ran beside the one before
  i64 replays = 0;   // of whole graphs
  i64 copies = 0;    // uploads and downloads
  i64 transfers = 0;
  i64 waits = 0;  // by the host, for work that it had not yet seen finished
};

// For each kernel's name: its launches, and their seconds on the GPU.
using Profile = std::map<std::string, std::pair<i64, double>>;

// After a fault or a stall every call throws GpuError: only a new process gets a sound GPU again.
// Buffers may be released on any thread, so calls take a lock.
class Device : public std::enable_shared_from_this<Device> {
 public:
  Device(Vendor vendor, const std::string& library, const std::string& code, const std::string& address,
         double stall_seconds);
  ~Device();

  Vendor vendor() const { return runtime_->vendor; }
  i32 compute_units() const { return runtime_->compute_units; }
  // 90 for NVIDIA's 9.0, and 0 for AMD.
  i32 compute_capability() const { return runtime_->compute_capability; }
  // Of a workgroup, static and dynamic together.
  i32 shared_bytes_limit() const { return runtime_->shared_bytes_limit; }
  int runtime_version();
  Counts counts();

  std::shared_ptr<Buffer> allocate(i64 bytes);
  // The host's own pages, locked if the limit allows, which the GPU reads in place.
  std::shared_ptr<Buffer> allocate_registered(i64 bytes);
  // The runtime's own pinned memory, which it can copy to and from without waiting.
  std::shared_ptr<Buffer> allocate_staging(i64 bytes);

  using Bytes = std::vector<u8>;
  struct Request {
    template <class Arguments>
    Request(const Kernel<Arguments>& kernel, Grid grid, const Arguments& values, Accesses accesses = {})
        : name(kernel.name),
          threads(kernel.threads),
          shared_bytes(kernel.shared_bytes),
          grid(grid),
          arguments(reinterpret_cast<const u8*>(&values), reinterpret_cast<const u8*>(&values + 1)),
          accesses(std::move(accesses)) {}

    const char* name;
    i32 threads, shared_bytes;
    Grid grid;
    Bytes arguments;
    Accesses accesses;
  };

  // A launch whose accesses are given runs beside the ones before it, if it does not meet them.
  void launch(const Request& request);
  template <class Arguments>
  void launch(const Kernel<Arguments>& kernel, Grid grid, const Arguments& arguments,
              Accesses accesses = {}) {
    launch(Request(kernel, grid, arguments, std::move(accesses)));
  }
  // Holds the step back until the next call, which may add another to its launch.
  void launch_fused(RowFusion::Step step);
  // For work that is not needed at once. Each such launch follows one later launch, so as to run beside it.
  void postpone(Request request);
  void copy(void* to, const void* from, i64 bytes, int direction);

  i64 fence();
  bool reached(i64 fence);
  void wait(i64 fence);

  // Copies between pinned memory and the GPU, in a queue of their own, once the work has reached
  // `after_fence`. Returns a ticket, which is to that queue what a fence is to the work.
  i64 transfer(std::span<const Span> spans, int direction, i64 after_fence);
  bool transferred(i64 ticket);
  void wait_for_transfer(i64 ticket);
  // Work that is queued from now on runs after those transfers. The host does not wait.
  void order_after_transfer(i64 ticket);

  bool recording() const { return bool(recording_); }
  void start_recording();
  std::shared_ptr<Graph> stop_recording(bool as_one);
  void replay(Graph& graph, bool as_one);

  // The GPU's own time for the work queued between the two calls.
  void start_timer();
  double stop_timer();
  // Meanwhile graphs are replayed kernel by kernel.
  void start_profile();
  Profile stop_profile();

  bool overlaps_launches = false;

 private:
  struct Fence {
    i64 number;
    void* event;
  };
  struct Queue {
    void* stream = nullptr;
    std::deque<Fence> pending;
    i64 last_fence = 0;
    i64 queued_since_fence = 0;
  };
  struct Function {
    const char* name = nullptr;
    void* handle = nullptr;
    bool may_take_shared_memory = false;
  };
  struct Launch {
    const Function* function;
    Grid grid;
    i32 threads;
    i32 shared_bytes;
    Overlap overlap;
  };
  struct Timing {
    const char* kernel;
    void* start;
    void* stop;
  };
  struct Recording;
  using Lock = std::unique_lock<std::recursive_mutex>;

  // Every call begins with this. Most have all the launches queued that were held back or postponed.
  Lock enter(bool queues_all = true);
  void check(int error, const char* call);
  void check_allocation(int error, const char* call, i64 bytes);
  [[noreturn]] void fail(const std::string& why);
  template <class Release>
  std::shared_ptr<Buffer> adopt(void* data, void* host, Release release);

  bool is_needed(const Request& request) const;
  void end_fusion();
  void queue_next_postponed();
  void queue_postponed_for(const Accesses& accesses);
  void queue(const Request& request);
  Overlap overlap_for(const Accesses& accesses) const;
  const Function& find_function(const char* name, i32 shared_bytes);
  void send(const Launch& launch, const Bytes& arguments);
  void issue(const Launch& launch, const Bytes& arguments);

  void count_queued(Queue& queue);
  i64 fence(Queue& queue);
  bool retire_oldest(Queue& queue);
  bool reached(Queue& queue, i64 fence);
  void wait(Queue& queue, i64 fence);
  void order(Queue& later, Queue& earlier, i64 fence);
  bool drain() noexcept;

  void note(const Launch& launch, const Bytes& arguments);
  void capture(Recording& recording);
  void* mark_time();
  double seconds_between(void* start, void* stop);
  void collect_timings();

  const std::unique_ptr<const Runtime> runtime_;
  const std::chrono::duration<double> stall_;
  const u64 identity_;
  std::recursive_mutex mutex_;
  std::string failure_;
  void* module_ = nullptr;
  std::map<std::string, Function, std::less<>> functions_;
  Queue work_, transfers_;
  std::vector<void*> spare_events_, spare_timing_events_;
  RowFusion fusion_;
  std::deque<Request> postponed_;
  Accesses unfinished_;  // of the launches that may still run when the next one starts
  Counts counts_;
  std::shared_ptr<Recording> recording_;
  void* timer_start_ = nullptr;
  bool profiling_ = false;
  std::vector<Timing> timings_;
  Profile profile_;
};

// For Device's own methods.
#define HALOQ_CALL_RUNTIME(call, ...) check(runtime_->call(__VA_ARGS__), runtime_->call.name)

}  // namespace haloq::gpu
