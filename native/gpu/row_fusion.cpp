#include "gpu/row_fusion.h"

#include <algorithm>

#include "gpu/launches.h"

namespace haloq::gpu {
namespace {

Accesses accesses_of(const Scale& op) { return {written(op.x)}; }
Accesses accesses_of(const Add& op) { return {written(op.x), {op.y}}; }
Accesses accesses_of(const RmsNorm& op) { return {written(op.out), {op.x}, {op.weight}}; }
Accesses accesses_of(const Rotate& op) { return {written(op.x), {op.angles}}; }
Accesses accesses_of(const Swiglu& op) { return {written(op.out), {op.gate}, {op.up}}; }
Accesses accesses_of(const SigmoidGate& op) { return {written(op.x), {op.gates}}; }
Accesses accesses_of(const AddExperts& op) {
  return {written(op.sum), {op.places}, {op.parts, false, false}};
}
Accesses accesses_of(const ReadStreams& op) {
  return {written(op.out), {op.streams}, {op.read}, {op.weight}};
}
Accesses accesses_of(const WriteStreams& op) { return {written(op.streams), {op.y}, {op.weights}}; }

Accesses accesses_of(const StoreKeys& op) {
  return {any_pages(true), {op.cache.table, false, false}, {op.cache.owners}, {op.positions}, {op.keys},
          {op.values}};
}

Accesses accesses_of(const StreamSums& op) {
  return {written(op.weights.out),
          {rows_of(op.sums, 0, op.weights.out.rows)},
          {op.weights.base},
          {op.weights.scale}};
}

// Parts of a row lie side by side.
Accesses accesses_of(const Stage& op, i64 parts) {
  View x = op.x;
  x.width *= parts;
  return {written(rows_of(op.out, 0, parts * x.rows)), written(column_of(op.scales, parts * x.rows)), {x}};
}

template <class Op>
Accesses accesses_of(const Op& op, i64) {
  return accesses_of(op);
}

// Whether the workgroups of two different rows could meet, one of them writing.
bool conflict(const Access& first, const Access& second, i64 rows) {
  const View &a = first.view, &b = second.view;
  if (rows == 1 || !collide(first, second)) return false;
  if (!first.by_row || !second.by_row || a.rows != rows || b.rows != rows || a.stride != b.stride)
    return true;
  return std::max(end_of_row(a, 0), end_of_row(b, 0)) - std::min(a.data, b.data) > a.stride;
}

}  // namespace

#define STEP_OF(Op, own)                                                                              \
  RowFusion::Step RowFusion::step_of(const Op& op, Grid grid) {                                       \
    RowStep step;                                                                                     \
    step.kind = RowStep::Kind::Op, step.chunks = grid.y, step.own = op;                               \
    return {step, accesses_of(op, grid.y), grid.x, kernel::own.name, kernel::own.threads, sizeof op}; \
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

Accesses RowFusion::accesses() const {
  Accesses all;
  for (const Step& step : steps) all.insert(all.end(), step.accesses.begin(), step.accesses.end());
  return all;
}

}  // namespace haloq::gpu
