// The register types of kernels.
#pragma once

#include "../kernels.h"

namespace haloq::gpu {

using u32x2 = u32 __attribute__((vector_size(8)));
using u32x4 = u32 __attribute__((vector_size(16)));
using f32x8 = float __attribute__((vector_size(32)));

// Sixteen F16 values, two in a word with the first lowest.
using Halves = u32 __attribute__((vector_size(32)));

}  // namespace haloq::gpu
