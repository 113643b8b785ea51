// haloq.native._hip: the back end for gfx1151.
#include <pybind11/pybind11.h>

#include "gpu/launches.h"
#include "gpu/staging_ring.h"

namespace haloq::gpu {
namespace {

constexpr i64 kWorkspaceBytes = 128 << 20;

class HipBackend final : public Backend {
 public:
  HipBackend(const std::string& library, std::string code, const std::string& pci_address, bool exact,
             double stall_seconds, i64 workspace_bytes)
      : device_(std::make_shared<Device>(library, std::move(code), pci_address, stall_seconds)),
        workspace_(device_->allocate(workspace_bytes)),
        ring_(*device_),
        context_{*device_, exact, workspace_->data, workspace_bytes} {}

  std::string name() const override { return "hip"; }
  bool exact() const override { return context_.exact; }

  std::shared_ptr<Buffer> allocate(i64 bytes) override { return device_->allocate(bytes); }
  std::shared_ptr<Buffer> allocate_arena(i64 bytes) override {
    return direct_arena ? device_->allocate_registered(bytes) : device_->allocate(bytes);
  }

  void upload(u8* to, const void* from, i64 bytes) override {
    ring_.upload(to, static_cast<const u8*>(from), bytes);
  }
  void download(void* to, const u8* from, i64 bytes) override {
    ring_.download(static_cast<u8*>(to), from, bytes);
  }

  void launch(const Operation& operation) override { gpu::launch(operation, context_); }

  i64 fence() override { return device_->fence(); }
  bool reached(i64 fence) override { return device_->reached(fence); }
  void wait(i64 fence) override { device_->wait(fence); }

  Device& device() { return *device_; }

  bool direct_arena = true;

 private:
  const std::shared_ptr<Device> device_;
  const std::shared_ptr<Buffer> workspace_;
  StagingRing ring_;
  const Context context_;
};

}  // namespace
}  // namespace haloq::gpu

PYBIND11_MODULE(_hip, module) {
  namespace py = pybind11;
  using namespace haloq::gpu;
  using namespace py::literals;
  py::module_::import("haloq.native._core");
  module.attr("error_type") = py::handle(PyExc_RuntimeError);
  py::register_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const GpuError& error) {
      py::set_error(py::module_::import("haloq.native._hip").attr("error_type"), error.what());
    }
  });
  const py::call_guard<py::gil_scoped_release> released;
  py::class_<HipBackend, haloq::Backend, std::shared_ptr<HipBackend>>(module, "HipBackend")
      .def(py::init<const std::string&, std::string, const std::string&, bool, double, haloq::i64>(),
           "library"_a, "code"_a, "pci_address"_a, "exact"_a, "stall_seconds"_a,
           "workspace_bytes"_a = kWorkspaceBytes)
      .def_static("workspace_bytes", [] { return kWorkspaceBytes + StagingRing::kBytes; })
      .def_readwrite("direct_arena", &HipBackend::direct_arena)
      .def_property_readonly("runtime_version",
                             [](HipBackend& self) { return self.device().runtime_version(); })
      .def("start_timer", [](HipBackend& self) { self.device().start_timer(); })
      .def("stop_timer", [](HipBackend& self) { return self.device().stop_timer(); }, released);
}
