// haloq.native._core: tensors, back ends, and the arithmetic that the host needs with stable bits.
#include <pybind11/native_enum.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <cmath>

#include "bindings/bindings.h"
#include "cpu/cpu_backend.h"

namespace haloq {
namespace {

using namespace py::literals;
template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

void bind_types(py::module_& module) {
  py::native_enum<Type>(module, "Type", "enum.IntEnum")
      .value("U8", Type::U8)
      .value("I32", Type::I32)
      .value("I64", Type::I64)
#define VALUE(name) .value(#name, Type::name)
          HALOQ_WEIGHT_TYPES(VALUE)
#undef VALUE
      .value("E4M3_32", Type::E4M3_32)
      .value("E2M1_16", Type::E2M1_16)
      .value("E2M1_32", Type::E2M1_32)
      .value("E4M3_TAIL", Type::E4M3_TAIL)
      .finalize();
  module.def("row_bytes", row_bytes);

  py::class_<Tensor>(module, "Tensor")
      .def_property_readonly("type", [](const Tensor& x) { return x.view.type; })
      .def_property_readonly("rows", [](const Tensor& x) { return x.view.rows; })
      .def_property_readonly("width", [](const Tensor& x) { return x.view.width; })
      .def_property_readonly("nbytes", &Tensor::bytes)
      .def_property_readonly("address", [](const Tensor& x) { return reinterpret_cast<u64>(x.view.data); })
      .def_property_readonly(
          "host_address",
          [](const Tensor& x) {
            const Buffer& buffer = *x.buffer;
            return buffer.host ? reinterpret_cast<u64>(buffer.host) + (x.view.data - buffer.data) : 0;
          })
      .def("slice", &Tensor::slice_rows)
      .def("columns", &Tensor::columns)
      .def("reshape", &Tensor::reshape)
      .def("view", &Tensor::reinterpret, "type"_a, "rows"_a, "width"_a, "offset"_a = 0);
}

void upload(Backend& backend, const Tensor& to, const py::array& any_array) {
  const py::array array = py::array::ensure(any_array, py::array::c_style);
  if (array.nbytes() != to.bytes()) throw py::value_error("the array and the tensor differ in size");
  const void* from = array.data();
  const py::gil_scoped_release released;
  if (to.bytes() > 0) backend.upload(to.view.data, from, to.bytes());
}

py::array download(Backend& backend, const Tensor& tensor) {
  const View& view = tensor.view;
  const i64 bytes = tensor.bytes();
  py::array array = view.type == Type::F32   ? py::array(Array<float>({view.rows, view.width}))
                    : view.type == Type::I32 ? py::array(Array<i32>({view.rows, view.width}))
                    : view.type == Type::I64
                        ? py::array(Array<int64_t>({view.rows, view.width}))
                        : py::array(Array<u8>({view.rows, row_bytes(view.type, view.width)}));
  void* to = array.mutable_data();
  if (const py::gil_scoped_release released; bytes > 0) backend.download(to, view.data, bytes);
  return array;
}

void bind_backends(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> released;
  py::class_<Graph, std::shared_ptr<Graph>>(module, "Graph")
      .def_property_readonly("launches", &Graph::launches);
  BackendClass backend(module, "Backend");
  backend.def_property_readonly("name", &Backend::name)
      .def_property_readonly("exact", &Backend::exact)
      .def(
          "allocate", [](Backend& self, i64 bytes) { return Tensor::of_bytes(self.allocate(bytes), bytes); },
          released)
      .def(
          "allocate_arena",
          [](Backend& self, i64 bytes) { return Tensor::of_bytes(self.allocate_arena(bytes), bytes); },
          released)
      .def("upload", upload)
      .def("download", download)
      .def("fence", &Backend::fence)
      .def("reached", &Backend::reached)
      .def("wait", &Backend::wait, released)
      .def("start_recording", &Backend::start_recording)
      .def("stop_recording", &Backend::stop_recording, released)
      .def("replay", &Backend::replay, released)
      .def_readwrite("graphs", &Backend::graphs);
  bind_operations(module, backend);

  using cpu::CpuBackend;
  py::class_<CpuBackend, Backend, std::shared_ptr<CpuBackend>>(module, "CpuBackend")
      .def(py::init<int, bool, const std::string&>(), "threads"_a, "exact"_a = false,
           "instruction_set"_a = "")
      .def_property_readonly("instruction_set", &CpuBackend::instruction_set)
      .def_static("workspace_bytes", &CpuBackend::workspace_bytes)
      .def_static("instruction_sets", [] {
        std::vector<std::string> names;
        for (const cpu::Kernels* kernels : cpu::usable_kernels()) names.push_back(kernels->instruction_set);
        return names;
      });
}

// In doubles: at large positions, single-precision sines are neither accurate nor the same on every machine.
Array<float> rotary_angles(const Array<i32>& positions, const Array<float>& frequencies) {
  Array<float> angles({positions.size(), 2 * frequencies.size()});
  float* out = angles.mutable_data();
  for (py::ssize_t row = 0, rows = positions.size(), pairs = frequencies.size(); row < rows; ++row) {
    for (py::ssize_t pair = 0; pair < pairs; ++pair) {
      const double angle = static_cast<float>(positions.data()[row]) * frequencies.data()[pair];
      *out++ = static_cast<float>(std::cos(angle));
      *out++ = static_cast<float>(std::sin(angle));
    }
  }
  return angles;
}

}  // namespace

extern const char kBuild[];

}  // namespace haloq

PYBIND11_MODULE(_core, module) {
  module.attr("BUILD") = pybind11::str(&haloq::kBuild[0]);
  module.attr("KEY_TILE") = haloq::kKeyTile;
  haloq::bind_types(module);
  haloq::bind_backends(module);
  module.def("rotary_angles", haloq::rotary_angles);
}
