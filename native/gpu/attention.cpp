// The launches of attention, in its dense and sparse forms, and of the indexer.
#include "gpu/launches.h"

namespace haloq::gpu {
namespace {

// With fewer waves than this for each compute unit, a context's segments get waves of their own.
constexpr i64 kBusyWaves = 16;

void require_head_width(i64 width) {
  if (width <= kLargestHeadWidth) return;
  throw std::invalid_argument("the GPU takes heads up to " + std::to_string(kLargestHeadWidth) +
                              " wide, not " + std::to_string(width));
}

const Kernel<SplitAttention>* fast_attention(i64 head_width) {
  if (head_width == 64) return &kernel::attention_64;
  if (head_width == 128) return &kernel::attention_128;
  if (head_width == 256) return &kernel::attention_256;
  return head_width < 128 ? &kernel::attention : nullptr;
}

// Only the kernel for DeepSeek's width turns and rounds by itself.
void in_parts(const SparseAttention& op, const Context& context) {
  SparseAttention plain = op;
  plain.angles = {}, plain.rounds = false;
  if (op.angles) launch(op.turning(op.queries, false), context);
  sparse_attention(plain, context);
  if (op.angles) launch(op.turning(op.out, true), context);
  if (op.rounds) {
    launch(Pack{op.room_to_round(), op.out}, context);
    launch(Gather{op.out, op.room_to_round(), {}}, context);
  }
}

// False if there are rows enough to keep the GPU busy, or if their tiles might not fit in the workspace.
bool in_two_kernels(const SparseAttention& op, Context context) {
  const Target target = context.target;
  const i64 rows = op.out.rows, heads = op.sinks.width, units = context.device.compute_units();
  if (op.window.width != 512 || rows == 0 || rows * tiles(heads, 16) > units / 2) return false;
  const i64 entries = op.selected ? op.selected.width : op.entries.table.width * op.entries.page_entries;
  const i64 most_tiles =
      tiles(op.window.rows, sparse_entries(target)) + tiles(entries, sparse_entries(target));
  const i64 bytes = scored_tile_bytes(target, heads), groups = tiles(heads, sparse_heads(target));
  if (most_tiles == 0 || rows * (most_tiles * bytes + 256) > context.workspace_bytes) return false;
  const i64 shares = std::clamp<i64>(2 * units / (rows * groups), 1, most_tiles);
  const View scored{context.reserve(rows * most_tiles * bytes), rows * most_tiles, bytes, bytes, Type::U8};
  const SharedHeads split{op,          u32(sparse_heads(target)),
                          u32(shares), u32(most_tiles),
                          scored,      {context.workspace, rows, 1, 4, Type::I32}};
  context.device.launch(kernel::sparse_scores.on(target), {rows, groups, shares}, split);
  context.device.launch(kernel::sparse_mean, {rows, tiles(heads, kMeanHeads), 512 / kMeanColumns}, split);
  return true;
}

}  // namespace

void attention(const Attention& op, const Context& context) {
  require_head_width(op.head_width);
  const i64 heads = op.out.width / op.head_width, key_heads = op.cache.width / 2 / op.head_width;
  const Kernel<SplitAttention>* fast = fast_attention(op.head_width);
  if (context.exact || op.cache.type != Type::F16 || !fast) {
    return context.device.launch(kernel::attention_exact, {op.out.rows, heads}, op);
  }
  if (op.out.rows == 0) return;
  const i64 query_tiles = op.out.rows * heads / key_heads / 16 + op.cache.table.rows;
  Grid grid{tiles(query_tiles, kAttentionWaves),
            key_heads * (op.head_width / slice_columns(context.target, op.head_width))};
  // How much each row sees is known only to the GPU. The page table bounds it.
  const i64 segments = tiles(op.cache.table.width * kKeyTile, kSegmentEntries), rows = segments * op.out.rows;
  SplitAttention split{op, columns_of(Type::F32, op.out.width), columns_of(Type::F32, 2 * heads)};
  const bool idle = query_tiles * grid.y < kBusyWaves * context.device.compute_units();
  const Accesses accesses{
      written(op.out),       written(context.whole_workspace()), {op.queries},
      any_pages(false),      read_early(op.cache.table),         read_early(op.cache.starts),
      read_early(op.visible)};
  if (segments == 1 || !idle || share_workspace(context, rows, split.sums, split.statistics) < rows) {
    return context.device.launch(*fast, grid, SplitAttention{op, {}, {}}, accesses);
  }
  grid.z = segments;
  context.device.launch(*fast, grid, split, accesses);
  context.device.launch(kernel::attention_join, {op.out.rows, tiles(op.out.width, kJoinedColumns)}, split);
}

void sparse_attention(const SparseAttention& op, const Context& context) {
  require_head_width(op.window.width);
  if ((op.angles || op.rounds) && (context.exact || op.window.width != 512)) return in_parts(op, context);
  if (context.exact || op.window.width > kFastEntryWidth) {
    return context.device.launch(kernel::sparse_attention_exact, {op.out.rows, op.sinks.width}, op);
  }
  if (in_two_kernels(op, context)) return;
  // Heads are shared out for as long as there are compute units for them.
  u32 heads = sparse_heads(context.target);
  while (heads > 16 && op.out.rows * tiles(op.sinks.width, heads / 2) <= context.device.compute_units())
    heads /= 2;
  const auto& fast = op.window.width == 512 ? kernel::sparse_attention_512 : kernel::sparse_attention;
  context.device.launch(fast.on(context.target), {op.out.rows, tiles(op.sinks.width, heads)},
                        SharedHeads{op, heads});
}

void select(const Select& op, const Context& context) {
  const bool fast = !context.exact && op.keys.width <= kFastKeyWidth && op.keys.width % 16 == 0;
  const i64 positions = op.candidates == Candidates::Restrict ? op.blocks.width * op.block_entries
                                                              : op.keys.table.width * op.keys.page_entries;
  const i64 heads = tiles(op.head_weights.width, 16) * 16;
  // Only rows of one sequence can share their keys.
  const u32 together = std::clamp<i64>(op.selected.rows / std::max<i64>(op.keys.table.rows, 1), 1, 32);
  Scores scores{op,
                0,
                together,
                columns_of(Type::I32, positions),
                columns_of(Type::F16, heads * op.keys.width),
                columns_of(Type::F32, heads)};
  const i64 step = share_workspace(context, 4096, scores.queries, scores.head_weights, scores.ranks);
  for (; scores.first_row < op.selected.rows; scores.first_row += step) {
    const i64 rows = scores.ranks.rows = std::min(step, op.selected.rows - scores.first_row);
    if (fast) {
      context.device.launch(kernel::select_stage, {rows}, scores);
      context.device.launch(op.keys.width == 128 ? kernel::select_score_128 : kernel::select_score,
                            {tiles(rows, together), tiles(positions, kScoredKeys)}, scores);
    } else {
      context.device.launch(kernel::select_score_exact, {rows, tiles(positions, kScoredKeys)}, scores);
    }
    context.device.launch(kernel::select_best, {rows, op.candidates == Candidates::Choose ? 2 : 1}, scores);
  }
}

}  // namespace haloq::gpu
