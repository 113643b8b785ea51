// One function for each operation. Its file has the same name as in gpu/kernels.
#pragma once

#include "cpu/context.h"
#include "cpu/kernels/maths.h"

namespace haloq::cpu::HALOQ_ISA {

#define DECLARE(Op, name) void name(const Op& op, const Context& context);
HALOQ_OPERATIONS(DECLARE)
#undef DECLARE

}  // namespace haloq::cpu::HALOQ_ISA
