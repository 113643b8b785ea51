// The binding of the reader. _disk.pyi describes it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "reader.h"

namespace py = pybind11;
using namespace py::literals;
using namespace std::chrono_literals;

namespace haloq::io {
namespace {

// Keeps the reader and the target's memory alive for as long as a thread may write.
struct Read {
  std::shared_ptr<Reader> reader;
  py::object owner;
  Request request;

  ~Read() { reader->cancel(request); }
  bool done() { return reader->wait_for_any(std::array{&request}, 0ms); }
};

std::unique_ptr<Read> start_read(std::shared_ptr<Reader> reader,
                                 py::array_t<int64_t, py::array::c_style> spans, uintptr_t base,
                                 py::object owner, bool in_place, bool urgent) {
  if (spans.ndim() != 2 || spans.shape(1) != 4)
    throw std::invalid_argument("spans must have the shape [n, 4]");
  auto read = std::make_unique<Read>(std::move(reader), std::move(owner));
  const auto* first = reinterpret_cast<const Span*>(spans.data());
  read->request.spans.assign(first, first + spans.shape(0));
  read->request.base = reinterpret_cast<uint8_t*>(base);
  read->request.in_place = in_place;
  read->reader->submit(read->request, urgent);
  return read;
}

void wait_for_any(Reader& reader, const std::vector<Read*>& reads) {
  std::vector<Request*> requests;
  for (Read* read : reads) requests.push_back(&read->request);
  for (bool done = requests.empty() || reader.wait_for_any(requests, 0ms); !done;) {
    if (PyErr_CheckSignals()) throw py::error_already_set();
    py::gil_scoped_release release;
    done = reader.wait_for_any(requests, 100ms);
  }
}

int64_t finish(Read& read) {
  wait_for_any(*read.reader, {&read});
  if (!read.request.error.empty()) throw ReadError(read.request.error);
  return read.request.read_bytes;
}

int64_t cancel(Read& read) {
  read.reader->cancel(read.request);
  return read.request.read_bytes;
}

// A path in the message need not be UTF-8.
void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const ReadError& error) {
    py::set_error(PyExc_OSError, py::bytes(error.what()).attr("decode")("utf-8", "replace"));
  }
}

}  // namespace

PYBIND11_MODULE(_disk, module) {
  module.attr("BLOCK_BYTES") = kBlockBytes;
  module.attr("PIECE_BYTES") = kPieceBytes;
  py::register_local_exception_translator(translate);

  py::class_<Read>(module, "Read")
      .def_property_readonly("done", &Read::done)
      .def("finish", finish)
      .def("cancel", cancel, py::call_guard<py::gil_scoped_release>());

  py::class_<Reader, std::shared_ptr<Reader>>(module, "Reader")
      .def(py::init<const std::vector<Paths>&, int, bool, int>(), "files"_a, "threads"_a, "direct"_a = true,
           "copies"_a = 1)
      .def_property_readonly("direct", &Reader::direct)
      .def("start", start_read, "spans"_a, "base"_a, "owner"_a, "in_place"_a = false, "urgent"_a = false)
      .def("wait_for_any", wait_for_any, "reads"_a);
}

}  // namespace haloq::io
