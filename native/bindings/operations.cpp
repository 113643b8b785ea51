// Each operation becomes a method of `Backend` that takes the fields of its struct, in order.
#include <pybind11/native_enum.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <array>
#include <vector>

#include "bindings/bindings.h"

namespace haloq {
namespace {

using namespace py::literals;

// `Pages`, with its tensors kept alive.
struct HeldPages {
  Pages pages;
  std::array<Tensor, 3> tensors;
};

// None arrives as a null pointer and becomes an absent operand, which `check` refuses where one is needed.
using T = const Tensor*;
using P = const HeldPages*;

View field(T tensor) { return tensor ? tensor->view : View{}; }
Pages field(P held) { return held ? held->pages : Pages{}; }
template <class Scalar>
Scalar field(Scalar value) {
  return value;
}

void launch(Backend& backend, const Operation& operation) {
  check(operation);
  const py::gil_scoped_release released;
  backend.launch(operation);
}

template <class Op, class... Arguments>
void method(Backend& backend, Arguments... arguments) {
  launch(backend, Op{field(arguments)...});
}

void copy(Backend& backend, const std::vector<std::pair<Tensor, Tensor>>& targets_and_sources) {
  std::vector<Span> spans;
  for (const auto& [to, from] : targets_and_sources) {
    if (to.bytes() != from.bytes()) throw py::value_error("a copy's target and source differ in size");
    if (to.bytes() > 0) spans.push_back({to.view.data, from.view.data, to.bytes()});
  }
  if (!spans.empty()) launch(backend, Copy{spans.data(), std::ssize(spans)});
}

void matmuls(Backend& backend, const std::vector<Tensor>& outs, T x, const std::vector<Tensor>& weights) {
  if (outs.size() != weights.size() || outs.size() > kMostMatmuls) {
    throw py::value_error("each of up to " + std::to_string(kMostMatmuls) + " weights needs one output");
  }
  Matmuls op{{}, field(x), {}};
  for (std::size_t i = 0; i < outs.size(); ++i) op.outs[i] = outs[i].view, op.weights[i] = weights[i].view;
  launch(backend, op);
}

}  // namespace

void bind_operations(py::module_& module, BackendClass& backend) {
  using namespace py::literals;
  py::native_enum<Scoring>(module, "Scoring", "enum.Enum")
      .value("SOFTMAX", Scoring::Softmax)
      .value("SQRT_SOFTPLUS", Scoring::SqrtSoftplus)
      .value("SIGMOID", Scoring::Sigmoid)
      .finalize();
  py::native_enum<Candidates>(module, "Candidates", "enum.Enum")
      .value("NONE", Candidates::None)
      .value("CHOOSE", Candidates::Choose)
      .value("RESTRICT", Candidates::Restrict)
      .finalize();
  py::class_<HeldPages>(module, "Pages")
      .def(py::init([](const Tensor& table, const Tensor& starts, const Tensor& owners, i64 offset,
                       i64 page_entries, i64 width, Type type) {
             return HeldPages{{table.view, starts.view, owners.view, offset, page_entries, width, type},
                              {table, starts, owners}};
           }),
           "table"_a, "starts"_a, "owners"_a, "offset"_a, "page_entries"_a, "width"_a, "type"_a);

  module.attr("DELTA_CHUNK") = kDeltaChunk;
  module.def("delta_state_width", delta_state_width, "key_width"_a, "value_width"_a);

  backend.def("copy", copy)
      .def("zero", method<Zero, T>)
      .def("gather", method<Gather, T, T, T>)
      .def("pack", method<Pack, T, T>)
      .def("scale", method<Scale, T, float>)
      .def("add", method<Add, T, T, float>)
      .def("rms_norm", method<RmsNorm, T, T, T, float>)
      .def("layer_norm", method<LayerNorm, T, T, T, T, float>)
      .def("rotate", method<Rotate, T, T, i64, i64, bool>)
      .def("swiglu", method<Swiglu, T, T, T, float>)
      .def("gelu", method<Gelu, T, bool>)
      .def("matmul", method<Matmul, T, T, T>)
      .def("route", method<Route, T, T, T, T, T, Scoring, float, bool>)
      .def("matmuls", matmuls)
      .def("group_pairs", method<GroupPairs, T, T, T, T, T>)
      .def("experts", method<Experts, T, T, T, T, T, T, i64, i64, Type, Type, Type, float>)
      .def("add_experts", method<AddExperts, T, T, T, i64>)
      .def("store_entries", method<StoreEntries, T, T, P>)
      .def("extend_recent", method<ExtendRecent, T, T, T, P>)
      .def("store_keys", method<StoreKeys, T, T, T, P, i64>)
      .def("attention", method<Attention, T, T, T, P, i64, float>)
      .def("norm_heads", method<NormHeads, T, T, T, T, i64, i64, float>)
      .def("sigmoid_gate", method<SigmoidGate, T, T>)
      .def("blend_streams", method<BlendStreams, T, T, T>)
      .def("inject_streams", method<InjectStreams, T, T, T, float>)
      .def("match_streams", method<MatchStreams, T, T, T>)
      .def("convolve", method<Convolve, T, T, T, T, P, i64>)
      .def("pool_recent", method<PoolRecent, T, T, T, T, P, i64>)
      .def("expand_blocks", method<ExpandBlocks, T, T, T, i64>)
      .def("delta_net", method<DeltaNet, T, T, T, T, T, T, T, T, T, P, P, P, i64, i64, float>)
      .def("pool", method<Pool, T, T, T, T, i64>)
      .def("select", method<Select, T, T, T, T, P, Candidates, T, i64>)
      .def("sparse_attention", method<SparseAttention, T, T, T, T, T, P, T, T, T, bool>, "out"_a, "queries"_a,
           "sinks"_a, "window"_a, "ranges"_a, "entries"_a, "selected"_a, "visible"_a, "angles"_a = nullptr,
           "rounds"_a = false)
      .def("stream_weights", method<StreamWeights, T, T, T, T, T, i64, float, float>)
      .def("read_streams", method<ReadStreams, T, T, T, T, float>)
      .def("write_streams", method<WriteStreams, T, T, T>)
      .def("sample", method<Sample, T, T, T, T, T>)
      .def("engram_gate", method<EngramGate, T, T, T, T, float>);
}

}  // namespace haloq
