// Gathers consecutive steps on the same rows into one launch, as long as no row needs another's results.
#pragma once

#include <vector>

#include "gpu/kernels.h"
#include "gpu/runtime.h"

namespace haloq::gpu {

class RowFusion {
 public:
  // What a step touches. Unless it is `by_row`, any workgroup may touch all of it.
  struct Access {
    View view;
    bool writes = false;
    bool by_row = true;
  };

  struct Step {
    RowStep step;
    std::vector<Access> accesses;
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

  std::vector<Step> steps;
};

}  // namespace haloq::gpu
