// All heads of a token attend to the same short list of entries, so the heads go in the lanes and each entry
// is decoded once. The list is taken in tiles, with a running softmax.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/packing.h"
#include "cpu/kernels/pages.h"
#include "cpu/kernels/tiles.h"

namespace haloq::cpu::HALOQ_ISA {
namespace {

constexpr i64 kTileEntries = 96;

class Token {
 public:
  Token(const SparseAttention& op, i64 row, Scratch scratch)
      : heads_(op.sinks.width),
        lanes_(ceil_div(heads_, kLanes) * kLanes),
        width_(op.window.width),
        stride_(width_ + 16),  // rows of a power of two would all fall in the same cache sets
        out_(op.out.row(row)),
        queries_(scratch.take<float>(width_ * lanes_)),
        entries_(scratch.take<float>(kTileEntries * stride_)),
        scores_(scratch.take<float>(kTileEntries * lanes_)),
        peaks_(scratch.take<float>(lanes_)),
        weights_(scratch.take<float>(lanes_)) {
    const float scale = 1 / __builtin_sqrtf(width_);
    for (i64 head = 0; head < lanes_; head += kLanes) {
      LaneRows rows;
      for (int lane = 0; lane < kLanes; ++lane) {
        rows.row[lane] = op.queries.row<u8>(row) + lesser(head + lane, heads_ - 1) * width_ * sizeof(float);
      }
      for (i64 channel = 0; channel < width_; channel += 8) {
        Words words[8];
        rows.transpose(channel * sizeof(float), words);
        for (int i = 0; i < 8; ++i) store(queries_ + (channel + i) * lanes_ + head, Floats(words[i]) * scale);
      }
      // The sink is an entry of weight 1 and no value.
      store(peaks_ + head, load_some(op.sinks.row(0) + head, lesser<i64>(kLanes, heads_ - head)));
      store(weights_ + head, splat(1.0f));
    }
    std::memset(out_, 0, heads_ * width_ * sizeof(float));
  }

  void attend_to(const u8* entry, Type type) {
    decode_row(entries_ + waiting_ * stride_, entry, type, width_);
    if (++waiting_ == kTileEntries) take_tile();
  }

  void finish() {
    if (waiting_ > 0) take_tile();
    for (i64 head = 0; head < heads_; ++head) scale_head(head, 1 / weights_[head]);
  }

 private:
  void scale_head(i64 head, float factor) {
    for (float* x = out_ + head * width_; x < out_ + (head + 1) * width_; x += kLanes)
      store(x, load<Floats>(x) * factor);
  }

  void take_tile() {
    // In slices of the depth, so that the queries in use stay in L1.
    constexpr i64 kSlice = 64;
    for (i64 channel = 0; channel < width_; channel += kSlice) {
      multiply_floats({scores_, lanes_, waiting_, lanes_, channel > 0}, {entries_ + channel, stride_},
                      queries_ + channel * lanes_, lanes_, kSlice);
    }
    for (i64 head = 0; head < lanes_; head += kLanes) {
      float* scores = scores_ + head;
      const Floats earlier = load<Floats>(peaks_ + head);
      Floats peak = earlier;
      for (i64 i = 0; i < waiting_; ++i) peak = greater(peak, load<Floats>(scores + i * lanes_));
      const Floats shrink = exp(earlier - peak);
      Floats weights = load<Floats>(weights_ + head) * shrink;
      for (i64 i = 0; i < waiting_; ++i) {
        const Floats weight = exp(load<Floats>(scores + i * lanes_) - peak);
        store(scores + i * lanes_, weight);
        weights += weight;
      }
      store(peaks_ + head, peak);
      store(weights_ + head, weights);
      for (int lane = 0; lane < kLanes && head + lane < heads_; ++lane) {
        if (shrink[lane] != 1) scale_head(head + lane, shrink[lane]);
      }
    }
    multiply_floats({out_, width_, heads_, width_, true}, {scores_, 1, lanes_}, entries_, stride_, waiting_);
    waiting_ = 0;
  }

  const i64 heads_, lanes_, width_, stride_;
  float* const out_;      // [head][channel]
  float* const queries_;  // [channel][head]
  float* const entries_;  // [entry][channel]
  float* const scores_;   // [entry][head]
  float* const peaks_;
  float* const weights_;
  i64 waiting_ = 0;
};

}  // namespace

void sparse_attention(const SparseAttention& op, const Context& context) {
  if (op.angles) rotate(op.turning(op.queries, false), context);
  context.for_tasks(op.out.rows, [&](i64 row, Scratch scratch) {
    Token token(op, row, scratch);
    const i32* range = op.ranges.row<i32>(row);
    for (i64 i = 0; i < range[1]; ++i) token.attend_to(op.window.row<u8>(range[0] + i), op.window.type);
    if (op.entries.table) {
      const SequencePages pages(op.entries, row);
      const i32* selected = op.selected ? op.selected.row<i32>(row) : nullptr;
      for (i64 i = 0, count = selected ? op.selected.width : int_at(op.visible, row); i < count; ++i) {
        if (const i64 index = selected ? selected[i] : i; index >= 0)
          token.attend_to(pages.entry(index), op.entries.type);
      }
    }
    token.finish();
  });
  if (op.angles) rotate(op.turning(op.out, true), context);
  if (op.rounds) {
    pack({op.room_to_round(), op.out}, context);
    gather({op.out, op.room_to_round(), {}}, context);
  }
}

}  // namespace haloq::cpu::HALOQ_ISA
