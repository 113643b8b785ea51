// A device's launches: which are fused, which wait, and which run beside the one before.
#include <stdexcept>
#include <utility>

#include "gpu/device.h"

namespace haloq::gpu {
namespace {

constexpr std::size_t kMostTimings = 8192;

}  // namespace

void Device::launch(const Request& request) {
  if (!is_needed(request)) return;
  const Lock lock = enter(false);
  end_fusion();
  queue_postponed_for(request.accesses);
  queue(request);
  queue_next_postponed();
}

void Device::launch_fused(RowFusion::Step step) {
  const Lock lock = enter(false);
  queue_postponed_for(step.accesses);
  if (!fusion_.takes(step)) end_fusion();
  fusion_.steps.push_back(std::move(step));
}

void Device::postpone(Request request) {
  if (!is_needed(request)) return;
  const Lock lock = enter(false);
  postponed_.push_back(std::move(request));
}

bool Device::is_needed(const Request& request) const {
  const Grid& grid = request.grid;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return false;
  if (grid.x * request.threads >= i64{1} << 32 || grid.y > 65535 || grid.z > 65535) {
    throw std::invalid_argument(std::string("the operands are too large for the GPU kernel ") + request.name);
  }
  if (request.shared_bytes > shared_bytes_limit()) {
    throw std::invalid_argument(std::string("this GPU has too little shared memory for the kernel ") +
                                request.name);
  }
  return true;
}

void Device::end_fusion() {
  if (fusion_.steps.empty()) return;
  const RowFusion held = std::exchange(fusion_, {});
  const RowFusion::Step& first = held.steps.front();
  Request request{kernel::fused_rows, {first.rows}, held.fused(), held.accesses()};
  if (held.steps.size() == 1) {
    request.name = first.name, request.threads = first.threads, request.grid.y = first.step.chunks;
    request.arguments.assign(first.step.arguments, first.step.arguments + first.bytes);
  }
  if (is_needed(request)) queue(request);
  queue_next_postponed();
}

void Device::queue_next_postponed() {
  if (postponed_.empty()) return;
  const Request next = std::move(postponed_.front());
  postponed_.pop_front();
  queue(next);
}

// Steps that are held back either came before what is postponed, or do not meet it.
void Device::queue_postponed_for(const Accesses& accesses) {
  const auto meets = [&](const Request& postponed) { return collide(accesses, postponed.accesses); };
  if (std::ranges::none_of(postponed_, meets)) return;
  end_fusion();
  while (!postponed_.empty()) queue_next_postponed();
}

void Device::queue(const Request& request) {
  const Launch launch{&find_function(request.name, request.shared_bytes), request.grid, request.threads,
                      request.shared_bytes, overlap_for(request.accesses)};
  if (launch.overlap != Overlap::Whole) unfinished_.clear();
  unfinished_.insert(unfinished_.end(), request.accesses.begin(), request.accesses.end());
  recording_ ? note(launch, request.arguments) : issue(launch, request.arguments);
}

Overlap Device::overlap_for(const Accesses& accesses) const {
  if (!overlaps_launches) return Overlap::None;
  if (!collide(accesses, unfinished_)) return Overlap::Whole;
  const auto too_soon = [&](const Access& access) { return access.early && collide(access, unfinished_); };
  return std::ranges::any_of(accesses, too_soon) ? Overlap::None : Overlap::Start;
}

const Device::Function& Device::find_function(const char* name, i32 shared_bytes) {
  auto found = functions_.find(std::string_view(name));
  if (found == functions_.end()) {
    void* handle = nullptr;
    check(runtime_->get_function(&handle, module_, name),
          (std::string("finding the kernel ") + name).c_str());
    found = functions_.try_emplace(name).first;
    found->second = {found->first.c_str(), handle};
  }
  Function& function = found->second;
  if (shared_bytes && !std::exchange(function.may_take_shared_memory, true)) {
    check(runtime_->allow_shared_memory(function.handle), name);
  }
  return function;
}

void Device::send(const Launch& launch, const Bytes& arguments) {
  check(runtime_->launch(launch.function->handle, launch.grid, launch.threads, launch.shared_bytes,
                         launch.overlap, work_.stream, arguments.data(), arguments.size()),
        launch.function->name);
}

void Device::issue(const Launch& launch, const Bytes& arguments) {
  void* start = profiling_ ? mark_time() : nullptr;
  send(launch, arguments);
  if (start) timings_.push_back({launch.function->name, start, mark_time()});
  ++counts_.launches;
  counts_.overlaps += launch.overlap == Overlap::Whole;
  count_queued(work_);
  if (timings_.size() == kMostTimings) collect_timings();
}

}  // namespace haloq::gpu
