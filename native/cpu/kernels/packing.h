// Rows of sequence state, to and from their packed types.
#pragma once

#include "cpu/kernels/maths.h"

namespace haloq::cpu::HALOQ_ISA {

void pack_row(u8* out, const float* x, Type type, i64 width);
// Also takes F16.
void decode_row(float* out, const u8* row, Type type, i64 width);

}  // namespace haloq::cpu::HALOQ_ISA
