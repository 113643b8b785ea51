// The compiler has these for gfx1151.
#pragma once

#include <machine.h>

namespace haloq::gpu {

DEVICE float exp(float x) { return __builtin_expf(x); }
DEVICE float log(float x) { return __builtin_logf(x); }

}  // namespace haloq::gpu
