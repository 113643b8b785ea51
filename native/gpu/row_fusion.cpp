#include "gpu/row_fusion.h"

#include <algorithm>

#include "gpu/launches.h"

namespace haloq::gpu {
namespace {

using Access = RowFusion::Access;
using Accesses = std::vector<Access>;

Access out(const View& view) { return {view, true}; }

Accesses accesses_of(const Scale& op) { return {out(op.x)}; }
Accesses accesses_of(const Add& op) { return {out(op.x), {op.y}}; }
Accesses accesses_of(const RmsNorm& op) { return {out(op.out), {op.x}, {op.weight}}; }
Accesses accesses_of(const Rotate& op) { return {out(op.x), {op.angles}}; }
Accesses accesses_of(const Swiglu& op) { return {out(op.out), {op.gate}, {op.up}}; }
Accesses accesses_of(const SigmoidGate& op) { return {out(op.x), {op.gates}}; }
Accesses accesses_of(const AddExperts& op) { return {out(op.sum), {op.places}, {op.parts, false, false}}; }
Accesses accesses_of(const ReadStreams& op) { return {out(op.out), {op.streams}, {op.read}, {op.weight}}; }
Accesses accesses_of(const WriteStreams& op) { return {out(op.streams), {op.y}, {op.weights}}; }

// The table stands for its pages.
Accesses accesses_of(const StoreKeys& op) { return {{op.cache.table, true, false}, {op.keys}, {op.values}}; }

Accesses accesses_of(const StreamSums& op) {
  return {out(op.weights.out), {op.sums}, {op.weights.base}, {op.weights.scale}};
}

Accesses accesses_of(const Stage& op) {
  const View scales{reinterpret_cast<u8*>(op.scales), op.x.rows, 1, sizeof(float), Type::F32};
  return {out(rows_of(op.out, 0, op.x.rows)), out(scales), {op.x}};
}

const u8* end_of_row(const View& view, i64 row) {
  return view.row<u8>(row) + row_bytes(view.type, view.width);
}

// Whether the workgroups of two different rows could meet, one of them writing.
bool conflict(const Access& first, const Access& second, i64 rows) {
  const View &a = first.view, &b = second.view;
  if (rows == 1 || !a || !b || !(first.writes || second.writes)) return false;
  if (end_of_row(a, a.rows - 1) <= b.data || end_of_row(b, b.rows - 1) <= a.data) return false;
  if (!first.by_row || !second.by_row || a.rows != rows || b.rows != rows || a.stride != b.stride)
    return true;
  return std::max(end_of_row(a, 0), end_of_row(b, 0)) - std::min(a.data, b.data) > a.stride;
}

}  // namespace

#define STEP_OF(Op, own)                                                                      \
  RowFusion::Step RowFusion::step_of(const Op& op, Grid grid) {                               \
    RowStep step;                                                                             \
    step.kind = RowStep::Kind::Op, step.chunks = grid.y, step.own = op;                       \
    return {step, accesses_of(op), grid.x, kernel::own.name, kernel::own.threads, sizeof op}; \
  }
HALOQ_ROW_STEPS(STEP_OF)

bool RowFusion::takes(const Step& next) const {
  if (steps.size() == kMostRowSteps) return false;
  for (const Step& step : steps) {
    if (step.rows != next.rows) return false;
    for (const Access& earlier : step.accesses) {
      const auto meets = [&](const Access& later) { return conflict(earlier, later, next.rows); };
      if (std::ranges::any_of(next.accesses, meets)) return false;
    }
  }
  return true;
}

FusedRows RowFusion::fused() const {
  FusedRows all;
  for (const Step& step : steps) all.steps[all.count++] = step.step;
  return all;
}

}  // namespace haloq::gpu
