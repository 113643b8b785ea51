#include "cpu/kernels/kernels.h"

#include <cmath>

namespace haloq::cpu::HALOQ_ISA {

static void launch(const Operation& operation, const Context& context) { HALOQ_OPERATIONS(HALOQ_CALL) }

static double softmax(float* probabilities, const float* logits, i64 count, float temperature) {
  const float peak = largest(logits, count);
  Sum sum;
  for_vectors(count, [&](i64 i, int lanes) {
    const Floats weight = exp((load_some(logits + i, lanes) - peak) / temperature);
    store_some(probabilities + i, weight, lanes);
    sum.part_for(i) += lane_numbers() < lanes ? weight : Floats{};
  });
  const float total = sum.total();
  for_vectors(count, [&](i64 i, int lanes) {
    store_some(probabilities + i, load_some(probabilities + i, lanes) / total, lanes);
  });
  // Rounded to f32, so that the last bit of the C library's logarithm does not show.
  return static_cast<double>(peak) / temperature + static_cast<float>(std::log(static_cast<double>(total)));
}

const Kernels kKernels = {kName, launch, softmax};

}  // namespace haloq::cpu::HALOQ_ISA
