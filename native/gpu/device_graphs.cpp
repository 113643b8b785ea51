// Launches are noted first and captured afterwards, so no other call can ever fall inside a capture.
#include <utility>

#include "gpu/device.h"

namespace haloq::gpu {

struct Device::Recording final : Graph {
  ~Recording() override {
    if (!executable) return;
    if (const Lock lock(device->mutex_); device->drain()) device->runtime_->destroy_executable(executable);
  }

  i64 launches() const override { return std::ssize(noted); }

  std::vector<std::pair<Launch, Bytes>> noted;  // with their arguments
  std::shared_ptr<Device> device;               // once the recording has stopped
  void* executable = nullptr;
};

void Device::start_recording() {
  const Lock lock = enter();
  refuse_if_recording(recording());
  recording_ = std::make_shared<Recording>();
}

void Device::note(const Launch& launch, const Bytes& arguments) {
  recording_->noted.emplace_back(launch, arguments);
}

std::shared_ptr<Graph> Device::stop_recording(bool as_one) {
  const Lock lock = enter();
  if (!recording_) throw std::logic_error("nothing is being recorded");
  const std::shared_ptr<Recording> recording = std::exchange(recording_, nullptr);
  recording->device = shared_from_this();
  if (as_one && !recording->noted.empty()) capture(*recording);
  return recording;
}

void Device::capture(Recording& recording) {
  HALOQ_CALL_RUNTIME(begin_capture, work_.stream, kCaptureThreadLocal);
  for (const auto& [launch, arguments] : recording.noted) send(launch, arguments);
  void* graph = nullptr;
  HALOQ_CALL_RUNTIME(end_capture, work_.stream, &graph);
  HALOQ_CALL_RUNTIME(instantiate, &recording.executable, graph, 0);
  HALOQ_CALL_RUNTIME(destroy_graph, graph);
}

void Device::replay(Graph& graph, bool as_one) {
  const Lock lock = enter();
  refuse_if_recording(recording());
  auto* recording = dynamic_cast<Recording*>(&graph);
  if (!recording || recording->device.get() != this) {
    throw std::invalid_argument("the graph is another back end's");
  }
  if (!as_one || profiling_ || recording->noted.empty()) {
    for (const auto& [launch, arguments] : recording->noted) issue(launch, arguments);
    return;
  }
  if (!recording->executable) capture(*recording);
  HALOQ_CALL_RUNTIME(launch_graph, recording->executable, work_.stream);
  ++counts_.replays;
  count_queued(work_);
}

}  // namespace haloq::gpu
