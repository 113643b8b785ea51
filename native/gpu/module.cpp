// haloq.native._gpu: the back end for AMD's and NVIDIA's GPUs. _gpu.pyi describes it.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "gpu/launches.h"
#include "gpu/staging_ring.h"
#include "tensor.h"

namespace py = pybind11;
using namespace py::literals;

namespace haloq::gpu {
namespace {

constexpr i64 kWorkspaceBytes = 128 << 20;

Vendor vendor_of(const std::string& name) {
  if (name != "hip" && name != "cuda") throw std::invalid_argument("a GPU back end is hip or cuda");
  return name == "hip" ? Vendor::Amd : Vendor::Nvidia;
}

// Graphs have kept the overlap of launches since this driver.
constexpr int kOverlappingDriver = 12030;

class GpuBackend final : public Backend {
 public:
  GpuBackend(const std::string& name, const std::string& library, const std::string& code,
             const std::string& address, bool exact, double stall_seconds, i64 workspace_bytes,
             bool hopper_code)
      : device_(std::make_shared<Device>(vendor_of(name), library, code, address, stall_seconds)),
        workspace_(device_->allocate(workspace_bytes)),
        ring_(*device_),
        context_{*device_,
                 name == "hip" ? Target::Gfx1151
                 : hopper_code ? Target::Sm90
                               : Target::Sm80,
                 exact, workspace_->data, workspace_bytes} {
    direct_arena = device_->vendor() == Vendor::Amd;
    device_->overlaps_launches = hopper_code && device_->runtime_version() >= kOverlappingDriver;
  }

  std::string name() const override { return device_->vendor() == Vendor::Amd ? "hip" : "cuda"; }
  bool exact() const override { return context_.exact; }

  std::shared_ptr<Buffer> allocate(i64 bytes) override { return device_->allocate(bytes); }
  std::shared_ptr<Buffer> allocate_arena(i64 bytes) override {
    return direct_arena ? device_->allocate_registered(bytes) : device_->allocate(bytes);
  }

  // Our own pages come first: they are huge, count as the process's, and take direct reads everywhere.
  std::shared_ptr<Buffer> allocate_pinned(i64 bytes) {
    try {
      return device_->allocate_registered(bytes);
    } catch (const GpuError&) {
      return device_->allocate_staging(bytes);
    }
  }

  void upload(u8* to, const void* from, i64 bytes) override {
    refuse_if_recording(device_->recording());
    ring_.upload(to, static_cast<const u8*>(from), bytes);
  }
  void download(void* to, const u8* from, i64 bytes) override {
    refuse_if_recording(device_->recording());
    ring_.download(static_cast<u8*>(to), from, bytes);
  }

  void launch(const Operation& operation) override { gpu::launch(operation, context_); }

  i64 fence() override { return unrecorded().fence(); }
  bool reached(i64 fence) override { return device_->reached(fence); }
  void wait(i64 fence) override { unrecorded().wait(fence); }

  void start_recording() override { device_->start_recording(); }
  std::shared_ptr<Graph> stop_recording() override { return device_->stop_recording(graphs); }
  void replay(Graph& graph) override { device_->replay(graph, graphs); }

  template <class Work>
  void download_during(void* to, const u8* from, i64 bytes, Work work) {
    refuse_if_recording(device_->recording());
    ring_.download_during(static_cast<u8*>(to), from, bytes, work);
  }

  bool& fuses_rows() { return context_.fuses_rows; }
  Device& device() { return *device_; }
  // For what a graph cannot hold.
  Device& unrecorded() {
    refuse_if_recording(device_->recording());
    return *device_;
  }

  bool direct_arena;

 private:
  const std::shared_ptr<Device> device_;
  const std::shared_ptr<Buffer> workspace_;
  StagingRing ring_;
  Context context_;
};

Tensor allocate_pinned(GpuBackend& backend, i64 bytes) {
  const std::shared_ptr<Buffer> buffer = backend.allocate_pinned(bytes);
  return {View{buffer->data, 1, bytes, bytes, Type::U8}, buffer};
}

i64 transfer(GpuBackend& backend, const py::array_t<i64, py::array::c_style>& spans, bool to_gpu,
             i64 after_fence) {
  static_assert(sizeof(Span) == 3 * sizeof(i64));
  if (spans.ndim() != 2 || spans.shape(1) != 3) throw py::value_error("a span is two addresses and a size");
  const std::span<const Span> list(reinterpret_cast<const Span*>(spans.data()), spans.shape(0));
  const py::gil_scoped_release released;
  return backend.unrecorded().transfer(list, to_gpu ? kHostToDevice : kDeviceToHost, after_fence);
}

py::array_t<i32> download_during(GpuBackend& backend, const Tensor& tensor, const py::function& work) {
  if (tensor.view.type != Type::I32 || tensor.view.rows != 1)
    throw py::value_error("only one row of I32 can be downloaded during other work");
  py::array_t<i32> values(tensor.view.width);
  void* to = values.mutable_data();
  {
    const py::gil_scoped_release released;
    backend.download_during(to, tensor.view.data, 4 * tensor.view.width, [&] {
      const py::gil_scoped_acquire acquired;
      work();
    });
  }
  return values;
}

py::dict counts(GpuBackend& backend) {
  const Counts now = backend.device().counts();
  return py::dict("launches"_a = now.launches, "overlaps"_a = now.overlaps, "replays"_a = now.replays,
                  "copies"_a = now.copies, "transfers"_a = now.transfers, "waits"_a = now.waits);
}

}  // namespace
}  // namespace haloq::gpu

PYBIND11_MODULE(_gpu, module) {
  using namespace haloq::gpu;
  using haloq::i64;
  using Self = GpuBackend&;
  py::module_::import("haloq.native._core");
  module.attr("error_type") = py::handle(PyExc_RuntimeError);
  py::register_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const GpuError& error) {
      py::set_error(py::module_::import("haloq.native._gpu").attr("error_type"), error.what());
    }
  });
  const py::call_guard<py::gil_scoped_release> released;
  using Text = const std::string&;
  py::class_<GpuBackend, haloq::Backend, std::shared_ptr<GpuBackend>>(module, "GpuBackend")
      .def(py::init([](Text name, Text library, Text code, Text address, bool exact, double stall, i64 bytes,
                       bool hopper) {
             const py::gil_scoped_release compiling;
             return std::make_shared<GpuBackend>(name, library, code, address, exact, stall, bytes, hopper);
           }),
           "name"_a, "library"_a, "code"_a, "address"_a, "exact"_a, "stall_seconds"_a,
           "workspace_bytes"_a = kWorkspaceBytes, "hopper_code"_a = false)
      .def_static("staging_bytes", [] { return StagingRing::kBytes; })
      .def_readwrite("direct_arena", &GpuBackend::direct_arena)
      .def_property(
          "overlaps_launches", [](Self self) { return self.device().overlaps_launches; },
          [](Self self, bool wanted) { self.device().overlaps_launches &= wanted; })
      .def_property(
          "fuses_rows", [](Self self) { return self.fuses_rows(); },
          [](Self self, bool wanted) { self.fuses_rows() = wanted; })
      .def_property_readonly("runtime_version", [](Self self) { return self.device().runtime_version(); })
      .def_property_readonly("compute_units", [](Self self) { return self.device().compute_units(); })
      .def_property_readonly("compute_capability",
                             [](Self self) { return self.device().compute_capability(); })
      .def_property_readonly("shared_bytes_limit",
                             [](Self self) { return self.device().shared_bytes_limit(); })
      .def_property_readonly("counts", counts)
      .def("allocate_pinned", allocate_pinned, released)
      .def("download_during", download_during)
      .def("transfer", transfer, "spans"_a, "to_gpu"_a, "after_fence"_a)
      .def("transferred", [](Self self, i64 ticket) { return self.device().transferred(ticket); })
      .def(
          "wait_for_transfer", [](Self self, i64 ticket) { self.unrecorded().wait_for_transfer(ticket); },
          released)
      .def("order_after_transfer",
           [](Self self, i64 ticket) { self.unrecorded().order_after_transfer(ticket); })
      .def("start_timer", [](Self self) { self.unrecorded().start_timer(); })
      .def(
          "stop_timer", [](Self self) { return self.unrecorded().stop_timer(); }, released)
      .def("start_profile", [](Self self) { self.device().start_profile(); })
      .def("stop_profile", [](Self self) { return self.device().stop_profile(); }, released);
}
