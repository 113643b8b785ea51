// Products with weights: one matrix, or many experts'. Both are cut into the same tasks, of one panel each.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/tiles.h"

namespace haloq::cpu::HALOQ_ISA {
namespace {

// The input rows that share one unpacking of a panel. Few enough to stay in the cache from panel to panel.
constexpr i64 kTaskRows = 264;
// Columns unpacked at a time. For few rows the panel should stay in L1; for many, the inputs should stream.
constexpr i64 kFewRows = 48;
constexpr i64 kNarrowColumns = 256, kWideColumns = 8192, kFloatColumns = 256;

// Input rows as floats, as blocks, or both if the weights that they meet differ in kind.
struct Inputs {
  const float* floats;
  i64 float_stride;
  InputBlock* blocks;
  i64 width;

  InputBlock* block_row(i64 row) const { return blocks + row * (width / kBlock); }
};

// Up to kTaskRows rows of the inputs, times one matrix.
struct Product {
  const u8* weight;
  i64 weight_stride;
  Type type;
  i64 first_row;
  i64 rows;
  float* out;
  i64 out_stride;
};

bool takes_blocks(Type weight, const Context& context) { return is_quantised(weight) && !context.exact; }
i64 block_bytes(i64 width) { return width / kBlock * i64{sizeof(InputBlock)}; }

void multiply_panel(const Product& product, i64 first, i64 count, const Inputs& x, bool as_blocks,
                    const u8* next, i64 next_bytes, Scratch scratch) {
  const PanelRows rows(count, [&](i64 i) { return product.weight + (first + i) * product.weight_stride; });
  if (as_blocks && product.rows == 1 && product.type == Type::Q8_0) {
    return multiply_row_q8_0(product.out + first, count, x.block_row(product.first_row), rows,
                             x.width / kBlock, {next, next_bytes, x.width / kBlock * kPanelVectors});
  }
  const i64 step = !as_blocks ? kFloatColumns : product.rows <= kFewRows ? kNarrowColumns : kWideColumns;
  const i64 tiles = as_blocks ? ceil_div(product.rows, kIntegerTileRows) : 0;
  ReadAhead ahead(next, next_bytes, ceil_div(x.width, kBlock) * (kPanelVectors + tiles));
  WeightBlock* blocks = scratch.take<WeightBlock>(as_blocks ? step / kBlock * kPanelVectors : 0);
  float* floats = scratch.take<float>(as_blocks ? 0 : step * kPanelRows);
  for (i64 column = 0; column < x.width; column += step) {
    const i64 columns = lesser(step, x.width - column);
    const Sums sums{product.out + first, product.out_stride, product.rows, count, column > 0};
    if (as_blocks) {
      unpack_blocks(blocks, rows, product.type, column, columns, ahead);
      multiply_blocks(sums, x.block_row(product.first_row) + column / kBlock, x.width / kBlock, blocks,
                      columns / kBlock, coding_of(product.type), ahead);
    } else {
      unpack_floats(floats, rows, product.type, column, columns, ahead);
      multiply_floats(sums, {x.floats + product.first_row * x.float_stride + column, x.float_stride}, floats,
                      kPanelRows, columns);
    }
  }
}

// All the matrices have `outputs` rows.
void multiply(const Product* products, i64 count, const Inputs& x, i64 outputs, const Context& context) {
  const i64 panels = ceil_div(outputs, kPanelRows);
  const auto rows_from = [&](i64 first) { return lesser<i64>(kPanelRows, outputs - first); };
  context.for_tasks(count * panels, [&](i64 task, Scratch scratch) {
    const Product& product = products[task / panels];
    const Product& next = products[lesser((task + 1) / panels, count - 1)];
    const i64 first = task % panels * kPanelRows, next_first = (task + 1) % panels * kPanelRows;
    const i64 next_bytes = task + 1 < count * panels ? rows_from(next_first) * next.weight_stride : 0;
    // A thread's first panel was nobody's next. Asking for all of it in order beats missing row by row.
    static thread_local const u8* asked_for = nullptr;
    const u8* own = product.weight + first * product.weight_stride;
    if (own != asked_for) ReadAhead(own, rows_from(first) * product.weight_stride, 1).step();
    asked_for = next.weight + next_first * next.weight_stride;
    multiply_panel(product, first, rows_from(first), x, takes_blocks(product.type, context), asked_for,
                   next_bytes, scratch);
  });
}

// Cuts the rows into products of nearly equal size, and returns the end of the list.
Product* add_products(Product* list, Product whole) {
  for (i64 parts = ceil_div(whole.rows, kTaskRows); parts > 0; --parts, ++list) {
    *list = whole;
    list->rows = whole.rows / parts;
    whole.rows -= list->rows;
    whole.first_row += list->rows;
    whole.out += list->rows * whole.out_stride;
  }
  return list;
}

// The places of one expert's pairs, or some of them.
struct Group {
  const u8* const* matrices;
  i64 first;
  i64 rows;
};

// The groups have `count` rows in all.
void run_groups(const Experts& op, const Group* groups, i64 count, Scratch shared, const Context& context) {
  const i64 width = op.x.width, hidden = op.hidden_width, used = op.weights.width;
  const bool gate_blocks = takes_blocks(op.gate_type, context), up_blocks = takes_blocks(op.up_type, context);
  const bool x_blocks = gate_blocks || up_blocks, x_floats = !gate_blocks || !up_blocks;
  const bool hidden_blocks = takes_blocks(op.down_type, context);
  float *gate = shared.take<float>(count * hidden), *up = shared.take<float>(count * hidden);
  float* gathered = shared.take<float>(x_floats ? count * width : 0);
  const Inputs x{gathered, width, shared.take<InputBlock>(count * (width / kBlock)), width};
  const Inputs activations{gate, hidden, shared.take<InputBlock>(count * (hidden / kBlock)), hidden};

  i32* pairs = shared.take<i32>(count);
  Product *const inward = shared.take<Product>(2 * count), *const outward = shared.take<Product>(count);
  Product *inward_end = inward, *outward_end = outward;
  for (i64 row = 0; row < count; row += groups++->rows) {
    const auto [matrices, first, rows] = *groups;
    inward_end = add_products(inward_end, {matrices[0], row_bytes(op.gate_type, width), op.gate_type, row,
                                           rows, gate + row * hidden, hidden});
    inward_end = add_products(inward_end, {matrices[1], row_bytes(op.up_type, width), op.up_type, row, rows,
                                           up + row * hidden, hidden});
    outward_end =
        add_products(outward_end, {matrices[2], row_bytes(op.down_type, hidden), op.down_type, row, rows,
                                   op.out.row(first - op.first), op.out.stride / i64{sizeof(float)}});
    for (i64 i = 0; i < rows; ++i) pairs[row + i] = *op.pairs.row<i32>(first + i);
  }

  context.for_rows(count, width, [&](i64 row) {
    const float* token = op.x.row(pairs[row] / used);
    if (x_blocks) quantise(x.block_row(row), token, width);
    if (x_floats) std::memcpy(gathered + row * width, token, width * sizeof(float));
  });
  multiply(inward, inward_end - inward, x, hidden, context);
  context.for_rows(count, 4 * hidden, [&](i64 row) {
    const float weight = op.weights.row(pairs[row] / used)[pairs[row] % used];
    float* gated = gate + row * hidden;
    for_vectors(hidden, [&](i64 i, int lanes) {
      const Floats value =
          swiglu(load_some(gated + i, lanes), load_some(up + row * hidden + i, lanes), op.limit);
      store_some(gated + i, value * weight, lanes);
    });
    if (hidden_blocks) quantise(activations.block_row(row), gated, hidden);
  });
  multiply(outward, outward_end - outward, activations, width, context);
}

}  // namespace

void matmul(const Matmul& op, const Context& context) {
  if (const i64 parts = op.x.width / op.weight.width; parts > 1) {
    for (i64 part = 0, outputs = op.weight.rows / parts; part < parts; ++part) {
      Matmul own = op;
      own.x.data += 4 * part * (own.x.width = op.weight.width);
      own.out.data += 4 * part * (own.out.width = outputs);
      own.weight.data += part * (own.weight.rows = outputs) * op.weight.stride;
      matmul(own, context);
    }
    return;
  }
  const i64 width = op.x.width, step = context.shared().room_for(block_bytes(width) + sizeof(Product));
  for (i64 first = 0; first < op.x.rows; first += step) {
    const i64 rows = lesser(step, op.x.rows - first);
    Scratch shared = context.shared();
    const Inputs x{op.x.row(first), op.x.stride / i64{sizeof(float)},
                   shared.take<InputBlock>(rows * (width / kBlock)), width};
    if (takes_blocks(op.weight.type, context)) {
      context.for_rows(rows, width,
                       [&](i64 row) { quantise(x.block_row(row), op.x.row(first + row), width); });
    }
    Product* products = shared.take<Product>(rows);
    const Product* end = add_products(products, {op.weight.data, op.weight.stride, op.weight.type, 0, rows,
                                                 op.out.row(first), op.out.stride / i64{sizeof(float)}});
    multiply(products, end - products, x, op.weight.rows, context);
  }
}

void matmuls(const Matmuls& op, const Context& context) {
  for (i32 i = 0; i < kMostMatmuls && op.weights[i]; ++i) matmul({op.outs[i], op.x, op.weights[i]}, context);
}

void experts(const Experts& op, const Context& context) {
  const bool x_floats = !takes_blocks(op.gate_type, context) || !takes_blocks(op.up_type, context);
  Scratch shared = context.shared();
  const i64 room = shared.room_for((2 * op.hidden_width + x_floats * op.x.width + 1) * sizeof(float) +
                                   block_bytes(op.x.width) + block_bytes(op.hidden_width) +
                                   3 * sizeof(Product) + sizeof(Group));
  Group* const groups = shared.take<Group>(room);
  const i32* starts = op.starts.row<i32>(0);
  i64 taken = 0, rows = 0;
  for (i64 expert = 0; expert < op.matrices.rows; ++expert) {
    const u8* const* matrices = op.matrices.row<const u8*>(expert);
    const i64 end = matrices[0] ? lesser<i64>(starts[expert + 1], op.first + op.out.rows) : 0;
    for (i64 first = starts[expert] < op.first ? op.first : starts[expert]; first < end;) {
      const i64 count = lesser(end - first, room - rows);
      groups[taken++] = {matrices, first, count};
      first += count;
      if ((rows += count) < room) continue;
      run_groups(op, groups, rows, shared, context);
      taken = rows = 0;
    }
  }
  if (rows) run_groups(op, groups, rows, shared, context);
}

}  // namespace haloq::cpu::HALOQ_ISA
