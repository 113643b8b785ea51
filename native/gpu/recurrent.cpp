// The launches of the delta net, and of the gates and short memories that go with it.
#include "gpu/launches.h"

namespace haloq::gpu {

void norm_heads(const NormHeads& op, const Context& context) {
  context.device.launch(op.head_width > 256 ? kernel::norm_heads_wide : kernel::norm_heads,
                        {op.x.rows, op.heads}, op, {written(op.out), {op.x}, {op.weight}, {op.angles}});
}

void sigmoid_gate(const SigmoidGate& op, const Context& context) {
  context.launch_step(kernel::sigmoid_gate, by_chunks(op.x), op);
}

void blend_streams(const BlendStreams& op, const Context& context) {
  context.device.launch(kernel::blend_streams, {op.out.rows, tiles(op.out.width, 256)}, op);
}

void inject_streams(const InjectStreams& op, const Context& context) {
  context.device.launch(kernel::inject_streams, {op.y.rows, tiles(op.y.width, kChunk), op.gates.width}, op);
}

void match_streams(const MatchStreams& op, const Context& context) {
  context.device.launch(kernel::match_streams, {op.out.rows, op.out.width}, op);
}

void convolve(const Convolve& op, const Context& context) {
  context.device.launch(kernel::convolve, by_chunks(op.out), op);
}

void pool_recent(const PoolRecent& op, const Context& context) {
  context.device.launch(kernel::pool_recent, by_chunks(op.out), op);
}

void expand_blocks(const ExpandBlocks& op, const Context& context) {
  context.device.launch(kernel::expand_blocks, by_chunks(op.out), op);
}

void delta_net(const DeltaNet& op, const Context& context) {
  if (op.key_width > kLargestDeltaKeyWidth) {
    throw std::invalid_argument("the GPU takes delta-net keys up to " +
                                std::to_string(kLargestDeltaKeyWidth) + " wide, not " +
                                std::to_string(op.key_width));
  }
  const i64 heads = op.strengths.width;
  context.device.launch(
      kernel::delta_net.on(context.target),
      {op.state.table.rows, heads, tiles(op.out.width / heads, kDeltaPanels * kDeltaColumns)}, op);
}

}  // namespace haloq::gpu
