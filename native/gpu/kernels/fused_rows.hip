// Each step on a row has a kernel of its own, and one more kernel takes a row through several steps.
#include "key_pages.h"
#include "rows.h"
#include "staging.h"
#include "streams.h"

namespace haloq::gpu {

#define DEFINE_KERNEL(Op, name) \
  KERNEL(name) { run(op, grid_y()); }
HALOQ_ROW_STEPS(DEFINE_KERNEL)

template <class Op>
static DEVICE void run_whole_row(const Op op, u32 chunks) {
  ROLLED for (u32 chunk = 0; chunk < chunks; ++chunk) run(op, chunk);
}

// Grid: rows.
KERNEL(fused_rows) {
  ROLLED for (u32 i = 0; i < op.count; ++i) {
    const RowStep& step = op.steps[i];
    if (i) barrier();
    switch (step.kind) {
#define RUN(Op, name)                      \
  case RowStep::Kind::Op:                  \
    run_whole_row(step.name, step.chunks); \
    break;
      HALOQ_ROW_STEPS(RUN)
    }
  }
}

}  // namespace haloq::gpu
