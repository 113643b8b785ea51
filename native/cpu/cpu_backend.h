#pragma once

#include <vector>

#include "backend.h"
#include "cpu/context.h"

namespace haloq::cpu {

// The kernels that this machine can run, best first.
const std::vector<const Kernels*>& usable_kernels();

// Runs each operation at once, so every fence is already reached.
class CpuBackend final : public Backend {
 public:
  CpuBackend(int threads, bool exact, const std::string& instruction_set);

  static i64 workspace_bytes(int threads) { return kSharedScratchBytes + threads * kThreadScratchBytes; }
  std::string instruction_set() const { return kernels_.instruction_set; }

  std::string name() const override { return "cpu"; }
  bool exact() const override { return context_.exact; }
  std::shared_ptr<Buffer> allocate(i64 bytes) override;
  std::shared_ptr<Buffer> allocate_arena(i64 bytes) override;
  void upload(u8* to, const void* from, i64 bytes) override;
  void download(void* to, const u8* from, i64 bytes) override;
  void launch(const Operation& operation) override;
  i64 fence() override { return refuse_if_recording(bool(recording_)), 0; }
  bool reached(i64) override { return true; }
  void wait(i64) override { refuse_if_recording(bool(recording_)); }
  void start_recording() override;
  std::shared_ptr<Graph> stop_recording() override;
  void replay(Graph& graph) override;

 private:
  struct Recording;

  const Kernels& kernels_;
  ThreadPool pool_;
  std::shared_ptr<Buffer> workspace_;
  Context context_;
  std::shared_ptr<Recording> recording_;
};

}  // namespace haloq::cpu
