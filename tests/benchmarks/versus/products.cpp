// Times llama.cpp's product of a matrix, which comes on standard input, with a few rows, on one thread.
// Arguments: type id, width, outputs, rounds, and the counts of rows. Prints the best seconds for each count.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"

// Infinite if this kind of buffer does not take the type.
static double best_seconds(ggml_backend_t backend, ggml_backend_buffer_type_t kind, ggml_type type,
                           const std::vector<char>& bytes, int width, int outputs, int rows, int rounds) {
  ggml_context *weights = ggml_init({1 << 20, nullptr, true}), *work = ggml_init({1 << 22, nullptr, true});
  ggml_tensor* matrix = ggml_new_tensor_2d(weights, type, width, outputs);
  ggml_tensor* x = ggml_new_tensor_2d(work, GGML_TYPE_F32, width, rows);
  ggml_tensor* product = ggml_mul_mat(work, matrix, x);
  ggml_backend_alloc_ctx_tensors_from_buft(weights, kind);
  ggml_backend_alloc_ctx_tensors(work, backend);
  double best = 1e300;
  if (!ggml_backend_supports_op(backend, product)) return best;
  std::vector<float> inputs(width * rows);
  for (float& input : inputs) input = drand48() - 0.5;
  ggml_backend_tensor_set(matrix, bytes.data(), 0, bytes.size());
  ggml_backend_tensor_set(x, inputs.data(), 0, 4 * inputs.size());
  ggml_cgraph* graph = ggml_new_graph(work);
  ggml_build_forward_expand(graph, product);
  while (rounds--) {
    const clock_t start = clock();
    ggml_backend_graph_compute(backend, graph);
    best = std::min(best, double(clock() - start) / CLOCKS_PER_SEC);
  }
  return best;
}

int main(int count, char** arguments) {
  const auto type = ggml_type(atoi(arguments[1]));
  const int width = atoi(arguments[2]), outputs = atoi(arguments[3]), rounds = atoi(arguments[4]);
  std::vector<char> bytes(ggml_row_size(type, width) * outputs);
  if (fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) return 1;

  ggml_backend_t backend = ggml_backend_cpu_init();
  ggml_backend_cpu_set_n_threads(backend, 1);
  // The extra kinds of buffer repack the weights for the processor, as llama.cpp does when it loads a model.
  const auto extra_kinds = ggml_backend_dev_get_extra_bufts_t(
      ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts"));
  std::vector<ggml_backend_buffer_type_t> kinds = {ggml_backend_cpu_buffer_type()};
  for (auto kind = extra_kinds(ggml_backend_get_device(backend)); *kind; ++kind) kinds.push_back(*kind);
  for (int i = 5; i < count; ++i) {
    double best = 1e300;
    for (auto kind : kinds) {
      best = std::min(best,
                      best_seconds(backend, kind, type, bytes, width, outputs, atoi(arguments[i]), rounds));
    }
    printf("%g\n", best);
  }
}
