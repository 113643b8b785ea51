// Dense and expert products: rows are staged in the workspace, and then multiplied.
#include <span>
#include <vector>

#include "gpu/launches.h"

namespace haloq::gpu {
namespace {

// These choices depend on the weights alone, so a row's bits do not depend on its batch.

bool is_aligned(const View& weight, i64 bytes) {
  return (reinterpret_cast<u64>(weight.data) | weight.stride) % bytes == 0;
}

bool is_fast(const Context& context, const View& weight) {
  return !context.exact && weight.width % 32 == 0 && (is_quantised(weight.type) || is_aligned(weight, 16));
}

Type unpacker_of(const Context& context, const View& weight) {
  if (!has_unpacker(weight.type)) return kAnyType;
  const bool ragged = weight.type == Type::Q8_0 && !is_aligned(weight, step_alignment(Type::Q8_0));
  return ragged && context.target != Target::Gfx1151 ? kAnyType : weight.type;
}

View staged_columns(bool fast, i64 width) {
  return fast ? columns_of(Type::F16, tiles(width, kStagedDepth) * kStagedDepth)
              : columns_of(Type::F32, width);
}

i64 most_rows(const Context& context, bool fast, i64 multiplies_per_row) {
  const i64 rows = most_multiplies(context.target, fast) / std::max<i64>(multiplies_per_row, 1);
  return std::clamp<i64>(rows / 128 * 128, 128, most_staged_rows(context.target));
}

Kernel<Product> fast_kernel(Target target, Type unpacker, Tokens size) {
#define CHOOSE(name, type)                                                                                \
  if (unpacker == type) {                                                                                 \
    if (size == Tokens::Medium) return kernel::matmul_medium_##name.on(target);                           \
    return (size == Tokens::Wide ? kernel::matmul_wide_##name : kernel::matmul_narrow_##name).on(target); \
  }
  HALOQ_UNPACKERS(CHOOSE)
#undef CHOOSE
  throw std::invalid_argument("not a type of weights");
}

// Rows that are ready for a product. Those of experts come in groups.
struct Staged {
  View x;
  const float* scales;
  i64 tokens;
  const GroupList* list = nullptr;
  i64 likely_groups = 0;
  bool groups_ready = false;
  bool alone = true;  // no other launch multiplies them
};

View view_of(const GroupList& list) {
  return {reinterpret_cast<u8*>(list.groups), list.most_groups, sizeof(Group), sizeof(Group), Type::U8};
}

// Experts' weights are written only by copies, whose accesses are never given.
Accesses accesses_of(const Product& product, const Staged& staged, const View& weight,
                     std::span<const Matrix> matrices) {
  const i64 rows = std::ranges::max(matrices, {}, &Matrix::first_token).first_token + staged.tokens;
  Accesses all{{rows_of(staged.x, 0, rows)}, {column_of(staged.scales, rows)}};
  if (staged.list) all.push_back({view_of(*staged.list), false, false, product.groups_ready});
  for (const Matrix& matrix : matrices) {
    all.push_back(written({matrix.out, staged.tokens, matrix.rows, matrix.out_stride, Type::F32}));
    if (staged.list) continue;
    const i64 bytes = row_bytes(weight.type, weight.width);
    all.push_back(read_early({const_cast<u8*>(matrix.weights), matrix.rows, bytes, matrix.stride, Type::U8}));
  }
  return all;
}

// All the matrices are of the kind of `weight`.
void multiply(const Context& context, Staged& staged, const View& weight, Tokens size,
              std::span<const Matrix> all) {
  const bool fast = staged.x.type == Type::F16;
  const Type unpacker = unpacker_of(context, weight);
  const ProductShape shape = fast ? product_shape(context.target, unpacker, size) : kExact;
  Kernel<Product> chosen = fast ? fast_kernel(context.target, unpacker, size) : kernel::matmul_exact;
  const i64 token_tiles = staged.list ? staged.likely_groups : tiles(staged.tokens, shape.tokens);
  Product product{};
  product.x = staged.x, product.scales = staged.scales, product.tokens = staged.tokens;
  product.groups = staged.list ? staged.list->groups : nullptr;
  product.type = weight.type, product.runs = weight.width / 32;
  product.block_runs = tiles(block_values(weight.type), 32);
  product.block_bytes = row_bytes(weight.type, 32 * product.block_runs);
  while (!all.empty()) {
    const std::span<const Matrix> matrices = all.first(std::min<i64>(all.size(), kMatricesPerLaunch));
    const auto workgroups = [&](i32 rows) {
      i64 count = 0;
      for (const Matrix& matrix : matrices) count += token_tiles * tiles(matrix.rows, rows);
      return count;
    };
    product.tile_rows =
        fast ? choose_weight_rows(context.target, context.device.compute_units(), shape, workgroups)
             : shape.weight_rows;
    product.groups_ready = std::exchange(staged.groups_ready, true);
    std::ranges::copy(matrices, product.matrices);
    const i64 weight_tiles = tiles(std::ranges::max(matrices, {}, &Matrix::rows).rows, product.tile_rows);
    const Grid grid = staged.list ? Grid{weight_tiles, staged.list->most_groups, std::ssize(matrices)}
                                  : Grid{token_tiles, weight_tiles, std::ssize(matrices)};
    if (staged.alone && shape.shared_bytes && grid.x * grid.y * grid.z <= context.device.compute_units()) {
      // Left to itself, the GPU puts two workgroups on one compute unit and none on another.
      chosen.shared_bytes =
          std::max(shape.shared_bytes, context.device.shared_bytes_limit() / 32 * 16 + 1024);
    }
    context.device.launch(chosen, grid, product, accesses_of(product, staged, weight, matrices));
    all = all.subspan(matrices.size());
  }
}

void multiply_dense(const Context& context, Staged& staged, const View& weight,
                    std::span<const Matrix> matrices) {
  i64 rows = 0;
  for (const Matrix& matrix : matrices) rows += matrix.rows;
  const i64 units = context.device.compute_units();
  const Tokens size =
      choose_tokens(context.target, units, unpacker_of(context, weight), 1, staged.tokens, rows);
  multiply(context, staged, weight, size, matrices);
}

Matrix matrix_of(const View& weight, const View& out, i64 first_row) {
  return {weight.data, out.row<u8>(first_row), 0, u32(weight.rows), u32(weight.stride), u32(out.stride), 0};
}

// Stages x in as few turns as the workspace allows, and calls use(first row, staged rows) in each.
template <class Use>
void in_turns(const Context& context, const View& all, i64 width, bool fast, i64 outputs, Use use) {
  const i64 parts = all.width / width;
  View staged = staged_columns(fast, width), scales = columns_of(Type::F32, 1);
  const i64 room =
      share_workspace(context, std::max(most_rows(context, fast, outputs * width), parts), staged, scales);
  if (room < parts) refuse_row();
  for (i64 first = 0; first < all.rows; first += room / parts) {
    View x = rows_of(all, first, std::min(room / parts, all.rows - first));
    x.width = width;
    const Stage stage{staged, scales.row(0), x, {}, {}, {}, 0, x.rows <= narrow_tokens(context.target)};
    context.launch_step(kernel::matmul_stage, {x.rows, parts}, stage, parts == 1);
    use(first, Staged{staged, scales.row(0), x.rows});
  }
}

View expert_matrix(Type type, i64 rows, i64 width) {
  return View{nullptr, rows, width, row_bytes(type, width), type};
}

}  // namespace

void matmul(const Matmul& op, const Context& context) {
  const i64 parts = op.x.width / op.weight.width, outputs = op.weight.rows / parts;
  in_turns(
      context, op.x, op.weight.width, is_fast(context, op.weight), outputs, [&](i64 first, Staged staged) {
        std::vector<Matrix> matrices;
        for (i64 part = 0; part < parts; ++part) {
          Matrix& matrix =
              matrices.emplace_back(matrix_of(rows_of(op.weight, part * outputs, outputs), op.out, first));
          matrix.out += 4 * part * outputs;
          matrix.first_token = part * staged.tokens;
        }
        multiply_dense(context, staged, op.weight, matrices);
      });
}

// Neighbours of one kind share a launch.
void matmuls(const Matmuls& op, const Context& context) {
  i64 count = 0, outputs = 0, fast = 0;
  for (; count < kMostMatmuls && op.weights[count]; ++count) {
    outputs += op.weights[count].rows;
    fast += is_fast(context, op.weights[count]);
  }
  if (fast % count) {
    for (i64 i = 0; i < count; ++i) matmul({op.outs[i], op.x, op.weights[i]}, context);
    return;
  }
  const auto kind = [&](i64 i) { return std::pair(op.weights[i].type, unpacker_of(context, op.weights[i])); };
  in_turns(context, op.x, op.x.width, fast, outputs, [&](i64 first, Staged staged) {
    std::vector<Matrix> matrices;
    for (i64 i = 0; i < count; ++i) {
      matrices.push_back(matrix_of(op.weights[i], op.outs[i], first));
      if (i + 1 < count && kind(i + 1) == kind(i)) continue;
      staged.alone = std::ssize(matrices) == count;
      multiply_dense(context, staged, op.weights[i], std::exchange(matrices, {}));
    }
  });
}

// The host does not know how the pairs fall, so grids are made for the most groups that there can be.
void experts(const Experts& op, const Context& whole) {
  if (op.out.rows == 0) return;
  const i64 width = op.x.width, hidden_width = op.hidden_width, count = op.matrices.rows;
  const View gates = expert_matrix(op.gate_type, hidden_width, width),
             ups = expert_matrix(op.up_type, hidden_width, width);
  const View downs = expert_matrix(op.down_type, width, hidden_width);
  const bool fast_in = is_fast(whole, gates), fast_out = is_fast(whole, downs);

  const i64 usual_pairs = tiles(op.pairs.rows, count),
            busy = std::min(count, tiles(op.out.rows, usual_pairs));
  const Type unpacker = unpacker_of(whole, gates);
  const Tokens size = choose_tokens(whole.target, whole.device.compute_units(), unpacker, busy, usual_pairs,
                                    2 * hidden_width);
  const i64 fast_tokens = product_shape(whole.target, unpacker, size).tokens;
  const i64 tokens = std::min(fast_in ? fast_tokens : kExact.tokens, fast_out ? fast_tokens : kExact.tokens);
  const auto most_groups = [&](i64 rows) { return std::min(rows, rows / tokens + count); };

  Context context = whole;
  Group* groups = reinterpret_cast<Group*>(context.reserve(most_groups(op.out.rows) * sizeof(Group)));
  View x = staged_columns(fast_in, width), hidden = staged_columns(fast_out, hidden_width);
  View gate = columns_of(Type::F32, hidden_width), up = gate, row_scales = columns_of(Type::F32, 1);
  const i64 room = share_workspace(context, most_rows(context, fast_in, width * hidden_width), x, hidden,
                                   gate, up, row_scales);
  float* scales = row_scales.row(0);
  const auto role = [](u32 which, const View& weight, const View& out, i64 first_row) {
    Matrix matrix = matrix_of(weight, out, first_row);
    matrix.role = which;
    return matrix;
  };
  const i64 step = tiles(op.out.rows, tiles(op.out.rows, room));
  for (i64 first = 0; first < op.out.rows; first += step) {
    const i64 rows = std::min(step, op.out.rows - first);
    const View pairs = rows_of(op.pairs, op.first + first, rows);
    const GroupList list{Stage{x, scales, op.x, pairs, op.weights, {}, 0, size == Tokens::Narrow},
                         op.matrices,
                         op.starts.row<u32>(0),
                         groups,
                         u32(op.first + first),
                         u32(tokens),
                         u32(most_groups(rows))};
    context.device.launch(kernel::experts_stage, {rows + 1}, list);
    const Matrix inward[] = {role(0, gates, gate, 0), role(1, ups, up, 0)},
                 outward[] = {role(2, downs, op.out, first)};
    const i64 likely_groups = std::max(tiles(rows, tokens), tiles(rows, usual_pairs));
    Staged inputs{x, scales, rows, &list, likely_groups},
        activations{hidden, scales, rows, &list, likely_groups, true};
    const bool alike = inputs.alone = op.gate_type == op.up_type;
    multiply(context, inputs, gates, size, std::span(inward).first(alike ? 2 : 1));
    if (!alike) multiply(context, inputs, ups, size, std::span(inward).last(1));
    context.device.launch(
        kernel::experts_stage_hidden, {rows},
        Stage{hidden, scales, gate, pairs, op.weights, up, op.limit, size == Tokens::Narrow},
        {written(hidden), written(row_scales), {gate}, {up}, {pairs}, {op.weights}});
    multiply(context, activations, downs, size, outward);
  }
}

}  // namespace haloq::gpu
