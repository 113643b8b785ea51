// Attention over cached keys and values. A page holds keys as [head][entry][column] and then values as
// [head][column][entry], so that both load straight into WMMA operands.
#include "softmax.h"

namespace haloq::gpu {
namespace {

constexpr u32 kTile = kKeyTile;

// These count values from the start of a page.
DEVICE u32 key_place(u32 head_width, u32 head, u32 entry) {
  return (head * kTile + entry % kTile) * head_width;
}
DEVICE u32 value_place(const Pages& cache, u32 column, u32 entry) {
  return (u32(cache.width) / 2 + column) * kTile + entry % kTile;
}

DEVICE u32 heads_for_each_key(const Attention& op) { return 2 * u32(op.out.width) / u32(op.cache.width); }

}  // namespace

KERNEL(store_keys) {
  const u32 entry = *op.positions.row<u32>(grid_x()), head_width = op.head_width;
  u8* page = page_of(op.cache, *op.cache.owners.row<i32>(grid_x()), entry / kTile);
  const auto put = [&](u32 place, float value) {
    if (op.cache.type == Type::F32) return store(page + 4 * place, value);
    store<u16>(page + 2 * place, to_halves(clamp(value, kLargestHalf), 0));
  };
  for_columns(op.keys.width, [&](u32 i) {
    put(key_place(head_width, i / head_width, entry) + i % head_width, op.keys.row(grid_x())[i]);
    put(value_place(op.cache, i, entry), op.values.row(grid_x())[i]);
  });
}

// Grid: the queries (rows times their heads) of one key head, key heads. Every 16th query of a sequence
// takes the next 15 with it.
KERNEL(attention) {
  const u32 group = heads_for_each_key(op), head_width = op.head_width, chunks = head_width / 16;
  const i32 sequence = *op.cache.owners.row<i32>(grid_x() / group);
  if ((grid_x() - *op.cache.starts.row<u32>(sequence) * group) % 16 != 0) return;
  const u32 end = *op.cache.starts.row<u32>(sequence + 1) * group, wanted = grid_x() + lane() % 16;
  const u32 query = min(wanted, end - 1), row = query / group;
  const u32 column = (grid_y() * group + query % group) * head_width;
  const i32 visible = *op.visible.row<i32>(row);
  const i32 written = reduce_wave(u32(visible), [](u32 a, u32 b) { return max(a, b); });

  constexpr u32 kChunks = kFastHeadWidth / 16;
  Halves queries[kChunks] = {};
  UNROLL for (u32 c = 0; c < kChunks; ++c) {
    if (c < chunks) queries[c] = f32_halves(op.queries.row(row) + column + 16 * c);
  }
  TiledMean<kChunks> mean(chunks, -kInfinity);
  for (i32 first = 0; first < same_in_wave(written); first += 16) {
    const u8* page = page_of(op.cache, sequence, first / kTile);
    const u8* key = page + 2 * key_place(head_width, grid_y(), first + operand_row());
    f32x8 scores = {};
    UNROLL for (u32 c = 0; c < kChunks; ++c) {
      if (c < chunks) scores = wmma(load<Halves>(key + 32 * c), queries[c], scores);
    }
    // An unwritten value may be a NaN, which a weight of zero does not cancel.
    Halves mask;
    UNROLL for (i32 i = 0; i < 8; ++i) {
      const i32 left = same_in_wave(written) - first - 2 * i;
      mask[i] = left > 1 ? ~0u : left == 1 ? 0xffff : 0;
    }
    const u8* value = page + 2 * value_place(op.cache, grid_y() * head_width + operand_row(), first);
    mean.add(scores * op.scale, visible - first,
             [&](u32 c) { return load<Halves>(value + 32 * kTile * c) & mask; });
  }
  mean.write(op.out.row(row) + column, wanted < end);
}

// Grid: rows, heads.
KERNEL(attention_exact) {
  const u32 head_width = op.head_width, key_head = grid_y() / heads_for_each_key(op);
  const i32 sequence = *op.cache.owners.row<i32>(grid_x());
  ExactMean mean(op.queries.row(grid_x()) + grid_y() * head_width, head_width, op.scale, -kInfinity);
  for (u32 entry = 0; entry < *op.visible.row<u32>(grid_x()); ++entry) {
    const u8* page = page_of(op.cache, sequence, entry / kTile);
    const auto at = [&](u32 place) {
      return op.cache.type == Type::F32 ? load<float>(page + 4 * place) : half_at(page + 2 * place);
    };
    mean.add([&](u32 i) { return at(key_place(head_width, key_head, entry) + i); },
             [&](u32 i) { return at(value_place(op.cache, key_head * head_width + i, entry)); });
  }
  mean.write(op.out.row(grid_x()) + grid_y() * head_width);
}

}  // namespace haloq::gpu
