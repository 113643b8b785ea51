// A device's copies, fences and clocks.
#include <algorithm>
#include <stdexcept>
#include <thread>
#include <utility>

#include "gpu/device.h"

namespace haloq::gpu {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A stall is a fence that does not come, so fences must be frequent. The queue is kept short enough that a
// launch never blocks inside the runtime, where no deadline could end it.
constexpr i64 kWorkPerFence = 64;
constexpr i64 kMostPendingFences = 16;
// A sleep can overrun by a millisecond, which a decode step would feel.
constexpr auto kSpin = 20ms;

}  // namespace

// ---- Work

void Device::copy(void* to, const void* from, i64 bytes, int direction) {
  const Lock lock = enter();
  check(runtime_->copy(to, from, bytes, direction, work_.stream), "a copy");
  ++counts_.copies;
  count_queued(work_);
}

i64 Device::fence() {
  const Lock lock = enter();
  return fence(work_);
}

bool Device::reached(i64 fence) {
  const Lock lock = enter();
  return reached(work_, fence);
}

void Device::wait(i64 fence) {
  const Lock lock = enter();
  counts_.waits += !work_.pending.empty() && work_.pending.front().number <= fence;
  wait(work_, fence);
}

// ---- Transfers

i64 Device::transfer(std::span<const Span> spans, int direction, i64 after_fence) {
  const Lock lock = enter();
  order(transfers_, work_, after_fence);
  for (const Span& span : spans) {
    check(runtime_->copy(span.to, span.from, span.bytes, direction, transfers_.stream), "a transfer");
    ++counts_.transfers;
    count_queued(transfers_);
  }
  reached(transfers_, transfers_.last_fence);  // gives finished events back
  return fence(transfers_);
}

bool Device::transferred(i64 ticket) {
  const Lock lock = enter();
  return reached(transfers_, ticket);
}

void Device::wait_for_transfer(i64 ticket) {
  const Lock lock = enter();
  counts_.waits += !reached(transfers_, ticket);
  wait(transfers_, ticket);
}

void Device::order_after_transfer(i64 ticket) {
  const Lock lock = enter();
  order(work_, transfers_, ticket);
}

// ---- Either queue

void Device::count_queued(Queue& queue) {
  if (++queue.queued_since_fence >= kWorkPerFence) wait(queue, fence(queue) - kMostPendingFences);
}

i64 Device::fence(Queue& queue) {
  if (queue.queued_since_fence == 0) return queue.last_fence;
  if (spare_events_.empty()) {
    HALOQ_CALL_RUNTIME(create_event, &spare_events_.emplace_back(), kEventWithoutTiming);
  }
  HALOQ_CALL_RUNTIME(record_event, spare_events_.back(), queue.stream);
  queue.pending.push_back({++queue.last_fence, spare_events_.back()});
  spare_events_.pop_back();
  queue.queued_since_fence = 0;
  return queue.last_fence;
}

void Device::order(Queue& later, Queue& earlier, i64 fence) {
  if (fence > earlier.last_fence) throw std::invalid_argument("there is no such fence or ticket");
  if (earlier.pending.empty() || fence < earlier.pending.front().number) return;
  void* event = earlier.pending[fence - earlier.pending.front().number].event;
  HALOQ_CALL_RUNTIME(wait_for_event, later.stream, event, 0);
  ++later.queued_since_fence;
}

bool Device::retire_oldest(Queue& queue) {
  const int state = runtime_->query_event(queue.pending.front().event);
  if (state == kErrorNotReady) return false;
  check(state, "queued work");
  spare_events_.push_back(queue.pending.front().event);
  queue.pending.pop_front();
  return true;
}

bool Device::reached(Queue& queue, i64 fence) {
  while (!queue.pending.empty() && queue.pending.front().number <= fence) {
    if (!retire_oldest(queue)) return false;
  }
  return true;
}

void Device::wait(Queue& queue, i64 fence) {
  const auto spin_until = Clock::now() + kSpin;
  while (!queue.pending.empty() && queue.pending.front().number <= fence) {
    const auto start = Clock::now();
    // The time is read before the query, so a process that was suspended does not blame the GPU.
    for (auto now = start; !retire_oldest(queue); now = Clock::now()) {
      if (now - start > stall_) {
        fail("the GPU stalled: it made no progress for " + std::to_string(i64(stall_.count())) + " s");
      }
      if (now > spin_until) std::this_thread::sleep_for(50us);
    }
  }
}

// Whether all queued work has finished. If not, its memory must never be released: that would block.
bool Device::drain() noexcept {
  try {
    const Lock lock = enter();
    for (Queue* queue : {&work_, &transfers_}) wait(*queue, fence(*queue));
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// ---- Clocks

void* Device::mark_time() {
  void* event = nullptr;
  if (spare_timing_events_.empty()) {
    HALOQ_CALL_RUNTIME(create_event, &event, 0);
  } else {
    event = spare_timing_events_.back();
    spare_timing_events_.pop_back();
  }
  HALOQ_CALL_RUNTIME(record_event, event, work_.stream);
  ++work_.queued_since_fence;
  return event;
}

// Uses both events up.
double Device::seconds_between(void* start, void* stop) {
  wait(work_, fence(work_));
  float milliseconds = 0;
  HALOQ_CALL_RUNTIME(time_between, &milliseconds, start, stop);
  spare_timing_events_.insert(spare_timing_events_.end(), {start, stop});
  return milliseconds / 1e3;
}

void Device::start_timer() {
  const Lock lock = enter();
  timer_start_ = mark_time();
}

double Device::stop_timer() {
  const Lock lock = enter();
  if (!timer_start_) throw std::logic_error("the timer was not started");
  return seconds_between(std::exchange(timer_start_, nullptr), mark_time());
}

void Device::collect_timings() {
  for (const Timing& timing : std::exchange(timings_, {})) {
    auto& [count, seconds] = profile_[timing.kernel];
    ++count;
    seconds += seconds_between(timing.start, timing.stop);
  }
}

void Device::start_profile() {
  const Lock lock = enter();
  profiling_ = true;
}

Profile Device::stop_profile() {
  const Lock lock = enter();
  profiling_ = false;
  collect_timings();
  return std::exchange(profile_, {});
}

}  // namespace haloq::gpu
