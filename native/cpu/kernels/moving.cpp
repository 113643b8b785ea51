// Copying, and converting between formats.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/packing.h"
#include "cpu/kernels/pages.h"
#include "cpu/kernels/panels.h"

namespace haloq::cpu::HALOQ_ISA {

void copy(const Copy& op, const Context& context) {
  if (op.count == 0) return;
  context.for_rows(op.count, op.spans[0].bytes / 16,
                   [&](i64 i) { std::memcpy(op.spans[i].to, op.spans[i].from, op.spans[i].bytes); });
}

void zero(const Zero& op, const Context& context) {
  const i64 bytes = row_bytes(op.out.type, op.out.width);
  context.for_rows(op.out.rows, bytes / 16, [&](i64 row) { std::memset(op.out.row<u8>(row), 0, bytes); });
}

void gather(const Gather& op, const Context& context) {
  const i64 width = op.out.width;
  const auto source = [&](i64 row) { return op.table.row<u8>(op.ids ? *op.ids.row<i32>(row) : row); };
  if (!is_quantised(op.table.type)) {
    return context.for_rows(op.out.rows, width,
                            [&](i64 row) { decode_row(op.out.row(row), source(row), op.table.type, width); });
  }
  // Weights have one unpacker, which fills panels.
  constexpr i64 kColumns = 256;
  context.for_tasks(ceil_div(op.out.rows, kPanelRows), [&](i64 task, Scratch scratch) {
    const i64 first = task * kPanelRows, count = lesser<i64>(kPanelRows, op.out.rows - first);
    const PanelRows rows(count, [&](i64 i) { return source(first + i); });
    float* panel = scratch.take<float>(kColumns * kPanelRows);
    ReadAhead nothing;
    for (i64 column = 0; column < width; column += kColumns) {
      const i64 columns = lesser(kColumns, width - column);
      unpack_floats(panel, rows, op.table.type, column, columns, nothing);
      for (i64 row = 0; row < count; ++row) {
        for (i64 i = 0; i < columns; ++i) op.out.row(first + row)[column + i] = panel[i * kPanelRows + row];
      }
    }
  });
}

void pack(const Pack& op, const Context& context) {
  context.for_rows(op.x.rows, 4 * op.x.width,
                   [&](i64 row) { pack_row(op.out.row<u8>(row), op.x.row(row), op.out.type, op.x.width); });
}

void store_entries(const StoreEntries& op, const Context& context) {
  context.for_rows(op.x.rows, 4 * op.x.width, [&](i64 row) {
    const i32 index = int_at(op.indices, row);
    if (index < 0) return;
    pack_row(SequencePages(op.entries, row).entry(index), op.x.row(row), op.entries.type, op.x.width);
  });
}

void extend_recent(const ExtendRecent& op, const Context& context) {
  const Pages& recent = op.recent;
  const i64 kept = recent.page_entries, bytes = row_bytes(recent.type, recent.width);
  context.for_rows(op.x.rows, 4 * op.x.width, [&](i64 row) {
    const i64 place = row + (int_at(recent.owners, row) + 1) * kept;
    pack_row(op.joined.row<u8>(place), op.x.row(row), recent.type, op.x.width);
  });
  context.for_rows(recent.table.rows, kept * bytes / 16, [&](i64 sequence) {
    const i64 first = int_at(recent.starts, sequence), rows = int_at(recent.starts, sequence + 1) - first;
    if (rows == 0) return;
    const SequencePages page(recent, first);
    const auto in_ring = [&](i64 i) { return page.entry((int_at(op.positions, first) + i) % kept); };
    const auto in_joined = [&](i64 i) { return op.joined.row<u8>(first + sequence * kept + i); };
    for (i64 i = 0; i < kept; ++i) std::memcpy(in_joined(i), in_ring(i), bytes);
    for (i64 i = rows < kept ? kept : rows; i < kept + rows; ++i)
      std::memcpy(in_ring(i), in_joined(i), bytes);
  });
}

}  // namespace haloq::cpu::HALOQ_ISA
