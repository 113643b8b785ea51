// `Sample` as two launches, whose shapes depend on no row's settings.
#include "gpu/launches.h"
#include "sampling.h"

namespace haloq::gpu {

void sample(const Sample& op, const Context& context) {
  const i64 blocks = sampling::blocks_of(op.logits.width);
  SampleBlocks part{op, columns_of(Type::U8, blocks * sizeof(sampling::Block))};
  const i64 step = share_workspace(context, std::max<i64>(op.logits.rows, 1), part.blocks);
  for (i64 first = 0; first < op.logits.rows; first += step) {
    const i64 rows = std::min(step, op.logits.rows - first);
    part.sample.results = rows_of(op.results, first, rows);
    part.sample.logits = rows_of(op.logits, first, rows);
    part.sample.settings = rows_of(op.settings, first, rows);
    context.device.launch(kernel::sample_summarise,
                          {tiles(blocks, kernel::sample_summarise.threads / 32), rows}, part);
    context.device.launch(kernel::sample_draw, {rows, 2}, part);
  }
}

}  // namespace haloq::gpu
