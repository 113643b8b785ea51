// Gathers consecutive steps on the same rows into one launch, as long as no row needs another's results.
#pragma once

#include <vector>

#include "gpu/access.h"
#include "gpu/kernels.h"
#include "gpu/runtime.h"

namespace haloq::gpu {

class RowFusion {
 public:
  struct Step {
    RowStep step;
    Accesses accesses;
    i64 rows;
    // Of its own kernel, which runs if the step stays alone.
    const char* name;
    i32 threads;
    std::size_t bytes;
  };

#define HALOQ_STEP_OF(Op, name) static Step step_of(const Op& op, Grid grid);
  HALOQ_ROW_STEPS(HALOQ_STEP_OF)
#undef HALOQ_STEP_OF

  bool takes(const Step& next) const;
  FusedRows fused() const;
  Accesses accesses() const;

  std::vector<Step> steps;
};

}  // namespace haloq::gpu
