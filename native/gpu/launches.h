// Each operation as kernel launches.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "gpu/device.h"

namespace haloq::gpu {

// Each operation may use the whole workspace. A launch that gives its accesses must list that use too.
struct Context {
  Device& device;
  Target target;
  bool exact;
  u8* workspace;
  i64 workspace_bytes;
  bool fuses_rows = true;

  // For one of HALOQ_ROW_STEPS. With few rows, a wide one is better shared out over many workgroups.
  template <class Op>
  void launch_step(const Kernel<Op>& kernel, Grid grid, const Op& op, bool may_fuse = true) const {
    const bool pays = grid.y <= most_fused_chunks(target) || grid.x >= device.compute_units();
    RowFusion::Step step = RowFusion::step_of(op, grid);
    if (!fuses_rows || !pays || !may_fuse || grid.x * grid.y == 0)
      return device.launch(kernel, grid, op, step.accesses);
    device.launch_fused(std::move(step));
  }

  View whole_workspace() const { return {workspace, 1, workspace_bytes, workspace_bytes, Type::U8}; }

  // Takes the start of the workspace out of it.
  u8* reserve(i64 bytes) {
    const i64 taken = 256 * tiles(bytes, 256);
    workspace_bytes -= taken;
    return std::exchange(workspace, workspace + taken);
  }
};

void launch(const Operation& operation, const Context& context);

// In products.cpp.
void matmul(const Matmul& op, const Context& context);
void matmuls(const Matmuls& op, const Context& context);
void experts(const Experts& op, const Context& context);

// In sample.cpp.
void sample(const Sample& op, const Context& context);

// In attention.cpp.
void attention(const Attention& op, const Context& context);
void sparse_attention(const SparseAttention& op, const Context& context);
void select(const Select& op, const Context& context);

// In recurrent.cpp.
void norm_heads(const NormHeads& op, const Context& context);
void sigmoid_gate(const SigmoidGate& op, const Context& context);
void blend_streams(const BlendStreams& op, const Context& context);
void inject_streams(const InjectStreams& op, const Context& context);
void match_streams(const MatchStreams& op, const Context& context);
void convolve(const Convolve& op, const Context& context);
void pool_recent(const PoolRecent& op, const Context& context);
void expand_blocks(const ExpandBlocks& op, const Context& context);
void delta_net(const DeltaNet& op, const Context& context);

inline Grid by_chunks(const View& x) { return {x.rows, tiles(x.width, kChunk)}; }

constexpr View rows_of(View view, i64 first, i64 count) {
  view.data += first * view.stride;
  view.rows = count;
  return view;
}

[[noreturn]] inline void refuse_row() {
  throw std::invalid_argument("one row of the operation is too large for the GPU's workspace");
}

// Deals the workspace out as matrices that all have the same number of rows: as many as fit.
template <class... Views>
i64 share_workspace(const Context& context, i64 most_rows, Views&... views) {
  ((views.stride = tiles(row_bytes(views.type, views.width), 4) * 4), ...);
  const i64 rows = std::min(std::max<i64>(most_rows, 1),
                            (context.workspace_bytes - 256 * i64{sizeof...(views)}) / (views.stride + ...));
  if (rows < 1) refuse_row();
  u8* free = context.workspace;
  ((views.data = free, views.rows = rows, free += tiles(rows * views.stride, 256) * 256), ...);
  return rows;
}

constexpr View columns_of(Type type, i64 width) { return View{nullptr, 0, width, 0, type}; }

inline View column_of(const float* values, i64 rows) {
  return {reinterpret_cast<u8*>(const_cast<float*>(values)), rows, 1, sizeof(float), Type::F32};
}

}  // namespace haloq::gpu
