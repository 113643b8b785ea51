#include "cpu/kernels/kernels.h"

namespace haloq::cpu::HALOQ_ISA {

static void launch(const Operation& operation, const Context& context) { HALOQ_OPERATIONS(HALOQ_CALL) }

const Kernels kKernels = {kName, launch};

}  // namespace haloq::cpu::HALOQ_ISA
