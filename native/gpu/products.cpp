// Dense and expert products: rows are staged in the workspace, then multiplied in groups.
#include <functional>
#include <span>
#include <utility>

#include "gpu/launches.h"

namespace haloq::gpu {
namespace {

// With these, a launch of the real model's takes some tens of milliseconds at most, and staged rows stay in
// the GPU's 32 MiB cache.
constexpr i64 kMostRows = 2048;
constexpr i64 kMostFastMultiplies = i64{1} << 38;
constexpr i64 kMostExactMultiplies = i64{1} << 34;

// Fewer wide workgroups than this would leave most of the GPU idle.
constexpr i64 kLeastWideWorkgroups = 16;

// The choice depends on the weights alone, so a row's bits do not depend on its batch.
bool is_fast(const Context& context, Type type, i64 width) {
#define IS(name) type == Type::name ||
  return (HALOQ_FAST_TYPES(IS) false) && !context.exact && width % 32 == 0;
#undef IS
}

View staged_columns(bool fast, i64 width) {
  return fast ? columns_of(Type::F16, tiles(width, kNarrow.depth) * kNarrow.depth)
              : columns_of(Type::F32, width);
}

i64 most_rows(bool fast, i64 multiplies_per_row) {
  const i64 rows = (fast ? kMostFastMultiplies : kMostExactMultiplies) / std::max<i64>(multiplies_per_row, 1);
  return std::clamp<i64>(rows / kWide.tokens * kWide.tokens, kWide.tokens, kMostRows);
}

const Kernel<Product>& fast_kernel(Type type, bool wide) {
#define CHOOSE(name) \
  if (type == Type::name) return wide ? kernel::matmul_wide_##name : kernel::matmul_narrow_##name;
  HALOQ_FAST_TYPES(CHOOSE)
#undef CHOOSE
  throw std::invalid_argument("not a type of weights");
}

template <class Wanted>
void launch_groups(Device& device, const Kernel<Product>& kernel, ProductShape shape, Product product,
                   std::span<const Group> groups, Wanted wanted) {
  Grid grid{0, tiles(product.weight.rows, shape.weight_rows), 0};
  for (const Group& group : groups) {
    if (!wanted(group)) continue;
    if (grid.z == kGroupsPerLaunch) device.launch(kernel, std::exchange(grid, {0, grid.y, 0}), product);
    product.groups[grid.z++] = group;
    grid.x = std::max(grid.x, tiles(group.rows, shape.tokens));
  }
  device.launch(kernel, grid, product);
}

void multiply(Device& device, const Product& product, std::span<const Group> groups) {
  if (product.x.type == Type::F32) {
    return launch_groups(device, kernel::matmul_exact, kExact, product, groups,
                         [](const Group&) { return true; });
  }
  i64 workgroups = 0;
  for (const Group& group : groups) {
    workgroups += tiles(group.rows, kWide.tokens) * tiles(product.weight.rows, kWide.weight_rows);
  }
  const auto wide = [&](const Group& group) {
    return group.rows > kNarrow.tokens && workgroups >= kLeastWideWorkgroups;
  };
  launch_groups(device, fast_kernel(product.weight.type, true), kWide, product, groups, wide);
  launch_groups(device, fast_kernel(product.weight.type, false), kNarrow, product, groups, std::not_fn(wide));
}

View matrix(Type type, i64 rows, i64 width) {
  return View{nullptr, rows, width, row_bytes(type, width), type};
}

// Walks the experts' pairs in runs that fit the workspace and one launch.
class PairRuns {
 public:
  explicit PairRuns(const Experts& op) : next_(op.groups), end_(op.groups + op.group_count) {}

  // Returns the number of pairs taken. A group is cut only after a whole number of tiles, if there is room.
  i64 take(i64 room) {
    taken_.clear();
    i64 rows = 0;
    while (next_ != end_ && rows < room && std::ssize(taken_) < kGroupsPerLaunch) {
      i64 count = std::min(next_->pairs - done_, room - rows);
      const bool cut = done_ + count < next_->pairs;
      if (cut && (rows > 0 || count >= kWide.tokens)) count -= count % kWide.tokens;
      if (count > 0) taken_.push_back({next_->gate, next_->up, next_->down, count});
      rows += count;
      done_ += count;
      if (cut) break;
      ++next_;
      done_ = 0;
    }
    return rows;
  }

  std::vector<Group> groups(const u8* ExpertGroup::* weights, const View& out) const {
    std::vector<Group> groups;
    i32 first = 0;
    for (const ExpertGroup& group : taken_) {
      groups.push_back({group.*weights, out.row<u8>(first), first, i32(group.pairs)});
      first += group.pairs;
    }
    return groups;
  }

 private:
  const ExpertGroup* next_;
  const ExpertGroup* const end_;
  i64 done_ = 0;  // of the next group's pairs
  std::vector<ExpertGroup> taken_;
};

}  // namespace

void matmul(const Matmul& op, const Context& context) {
  const i64 width = op.weight.width, parts = op.x.width / width, outputs = op.weight.rows / parts;
  const bool fast = is_fast(context, op.weight.type, width);
  View staged = staged_columns(fast, width), scales = columns_of(Type::F32, 1);
  const i64 room =
      share_workspace(context, std::max(most_rows(fast, outputs * width), parts), staged, scales);
  if (room < parts) refuse_row();
  const View weight = rows_of(op.weight, 0, outputs);
  for (i64 first = 0; first < op.x.rows; first += room / parts) {
    View x = rows_of(op.x, first, std::min(room / parts, op.x.rows - first));
    x.width = width;
    context.device.launch(kernel::matmul_stage, {x.rows, parts},
                          Stage{staged, scales.row(0), x, {}, {}, {}, 0});
    std::vector<Group> groups;
    for (i64 part = 0; part < parts; ++part) {
      groups.push_back({op.weight.row<u8>(part * outputs), op.out.row<u8>(first) + 4 * part * outputs,
                        i32(part * x.rows), i32(x.rows)});
    }
    multiply(context.device, {op.out.stride, staged, scales.row(0), weight, {}}, groups);
  }
}

void experts(const Experts& op, const Context& context) {
  Device& device = context.device;
  const i64 width = op.x.width, hidden_width = op.hidden_width;
  View x =
      staged_columns(is_fast(context, op.gate_type, width) && is_fast(context, op.up_type, width), width);
  View hidden = staged_columns(is_fast(context, op.down_type, hidden_width), hidden_width);
  View gate = columns_of(Type::F32, hidden_width), up = gate, row_scales = columns_of(Type::F32, 1);
  const i64 room = share_workspace(context, most_rows(!context.exact, width * hidden_width), x, hidden, gate,
                                   up, row_scales);
  float* scales = row_scales.row(0);
  PairRuns runs(op);
  for (i64 first = 0, rows; (rows = runs.take(room)) > 0; first += rows) {
    const View pairs = rows_of(op.pairs, first, rows), out = rows_of(op.out, first, rows);
    device.launch(kernel::matmul_stage, {rows}, Stage{x, scales, op.x, pairs, op.weights, {}, 0});
    multiply(device, {gate.stride, x, scales, matrix(op.gate_type, hidden_width, width), {}},
             runs.groups(&ExpertGroup::gate, gate));
    multiply(device, {up.stride, x, scales, matrix(op.up_type, hidden_width, width), {}},
             runs.groups(&ExpertGroup::up, up));
    device.launch(kernel::experts_stage_hidden, {rows},
                  Stage{hidden, scales, gate, pairs, op.weights, up, op.limit});
    multiply(device, {out.stride, hidden, scales, matrix(op.down_type, width, hidden_width), {}},
             runs.groups(&ExpertGroup::down, out));
  }
}

}  // namespace haloq::gpu
