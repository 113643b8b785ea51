// Normed heads, gates, and the streams that are mixed by gates.
#include "common.h"

namespace haloq::gpu {

// For a workgroup of `threads`, each of which reads `at_once` values before it uses any.
template <u32 threads, u32 at_once, class Sum>
static DEVICE void norm_head(const NormHeads& op, Sum sum) {
  const u32 width = op.head_width, heads = op.heads, pairs = op.angles.width / 2;
  const float* x = op.x.row(grid_x()) + grid_y() * (u32(op.x.width) / heads);
  const float* weight = op.weight.row(0) + (op.weight.width == op.head_width ? 0 : grid_y() * width);
  float* out = op.out.row(grid_x()) + grid_y() * (u32(op.out.width) / heads);
  float values[at_once], squares = 0;
  ROLLED for (u32 first = thread(); first < width; first += threads * at_once) {
    UNROLL for (u32 j = 0; j < at_once; ++j) values[j] = x[min(first + threads * j, width - 1)];
    UNROLL for (u32 j = 0; j < at_once; ++j) squares +=
        first + threads * j < width ? values[j] * values[j] : 0;
  }
  const float factor = 1 / sqrt(sum(squares) / width + op.epsilon);
  const auto normed = [&](u32 i) { return x[i] * factor * weight[i]; };
  ROLLED for (u32 i = thread(); i < pairs; i += threads) {
    const float a = normed(i), b = normed(pairs + i);
    const float cos = op.angles.row(grid_x())[2 * i], sin = op.angles.row(grid_x())[2 * i + 1];
    out[i] = a * cos - b * sin;
    out[pairs + i] = a * sin + b * cos;
  }
  ROLLED for (u32 first = 2 * pairs + thread(); first < width; first += threads * at_once) {
    UNROLL for (u32 j = 0; j < at_once; ++j) values[j] = normed(min(first + threads * j, width - 1));
    UNROLL for (u32 j = 0; j < at_once; ++j) {
      if (first + threads * j < width) out[first + threads * j] = values[j];
    }
  }
}

// Grid: rows, heads.
KERNEL(norm_heads) {
  norm_head<32, 4>(op, [](float x) { return wave_sum(x); });
}
KERNEL(norm_heads_wide) {
  norm_head<256, kRowLoads>(op, [](float x) { return workgroup_sum(x); });
}

// Grid: rows, groups of 256 columns.
KERNEL(blend_streams) {
  const u32 width = op.out.width, streams = u32(op.streams.width) / width, i = grid_y() * 256 + thread();
  if (i >= width) return;
  float sum = 0;
  for (u32 j = 0; j < streams; ++j)
    sum += sigmoid(op.gates.row(grid_x())[j * width + i]) * op.streams.row(grid_x())[j * width + i];
  op.out.row(grid_x())[i] = sum / streams;
}

// Grid: rows, chunks, streams.
KERNEL(inject_streams) {
  float* stream = op.streams.row(grid_x()) + grid_z() * u32(op.y.width);
  const float share = op.factor * sigmoid(op.gates.row(grid_x())[grid_z()]);
  const auto read = [&](u32 i) { return Two{stream[i], op.y.row(grid_x())[i]}; };
  for_columns(grid_y(), op.y.width, read,
              [&](u32 i, Two both) { stream[i] = both.first + share * both.second; });
}

// Grid: rows, streams.
KERNEL(match_streams) {
  const u32 width = u32(op.keys.width) / u32(op.out.width), first = grid_y() * width;
  float dot = 0;
  for (u32 i = first + thread(); i < first + width; i += 256)
    dot += op.queries.row(grid_x())[i] * op.keys.row(grid_x())[i];
  const float match = workgroup_sum(dot) / sqrt(width), root = sqrt(max(abs(match), 1e-6f));
  if (thread() == 0) op.out.row(grid_x())[grid_y()] = match < 0 ? -root : root;
}

}  // namespace haloq::gpu
