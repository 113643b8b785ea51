// The gated delta net, a chunk at a time. With G the product of the chunk's decays so far, and K the chunk's
// keys, each decayed since its own row, the state is diag(G) S + K'U. So S'k and S'q need one reading of S.
//
// A wave has two parts to play. It prepares one row of the chunk, with the key's channels in its lanes. And
// it keeps some rows of S in registers, with a column of each panel in each lane.
#include "recent.h"

namespace haloq::gpu {
namespace {

constexpr u32 kRowsInChunk = kDeltaChunk, kPanels = kDeltaPanels;
constexpr u32 kLaneChannels = kLargestDeltaKeyWidth / 32;
constexpr u32 kWaveChannels = kLargestDeltaKeyWidth / kRowsInChunk;
static_assert(kDeltaColumns == 32 && kRowsInChunk == 8);

// Channels past the key's width hold zeros.
struct alignas(16) DeltaChunk {
  using Channels = float[kLargestDeltaKeyWidth];
  Channels keys[kRowsInChunk], queries[kRowsInChunk], decays[kRowsInChunk];
  Channels state_keys[kRowsInChunk], state_queries[kRowsInChunk];  // each row's G k and G q, which meet S
  Channels total_decay, decayed_keys[kRowsInChunk];                // G and K at the chunk's end
  float matches[2][kRowsInChunk][kRowsInChunk];                    // each row's K k and K q, which meet U
  float strengths[kRowsInChunk];
  float shares[kRowsInChunk][kRowsInChunk][32][2 * kPanels];  // of S'Gk and S'Gq: by row, then by wave
  float residues[kRowsInChunk][32][kPanels];                  // v - S'Gk, or u for a row of an earlier pass
};
static_assert(kTarget == Target::Gfx1151 || i32{sizeof(DeltaChunk)} <= delta_workgroup(kTarget).shared_bytes);

DEVICE u32 channel(u32 j) { return kLaneChannels * lane() + j; }

// A lane's channels of a head. Those past its width repeat the last.
struct LaneChannels {
  float values[kLaneChannels];

  DEVICE void fetch(const float* x, u32 width) {
    UNROLL for (u32 j = 0; j < kLaneChannels; ++j) values[j] = x[min(channel(j), width - 1)];
  }

  DEVICE void put_unit_length(float* out, u32 width, float factor) const {
    float own[kLaneChannels], squares = 0;
    UNROLL for (u32 j = 0; j < kLaneChannels; ++j) {
      own[j] = channel(j) < width ? values[j] : 0;
      squares = fma(own[j], own[j], squares);
    }
    factor /= sqrt(wave_sum(squares) + 1e-6f);
    UNROLL for (u32 j = 0; j < kLaneChannels; ++j) out[channel(j)] = own[j] * factor;
  }
};

// A head has one, or one for each channel.
class Decays {
 public:
  DEVICE explicit Decays(const DeltaNet& op)
      : width_(op.decays.width == op.strengths.width ? 1 : op.key_width),
        rate_(op.rates.row(0)[grid_y()]),
        least_log_(op.least_log_decay),
        biases_(fetch(op.biases.row(0))) {}

  DEVICE LaneChannels fetch(const float* row) const {
    LaneChannels own;
    own.fetch(row + grid_y() * width_, width_);
    return own;
  }

  DEVICE void put(float* out, const LaneChannels& logits) const {
    float decay = 0;
    UNROLL for (u32 j = 0; j < kLaneChannels; ++j) {
      const float z = logits.values[j] + biases_.values[j];
      if (j == 0 || width_ > 1)
        decay = exp(least_log_ == 0 ? rate_ * softplus(z) : least_log_ * sigmoid(-rate_ * z));
      out[channel(j)] = decay;
    }
  }

 private:
  const u32 width_;
  const float rate_, least_log_;
  const LaneChannels biases_;
};

// Sums `count` values over the wave at once. Each exchange halves their number, and lane l ends with the sum
// of value l % count.
template <u32 count>
DEVICE float wave_sums(float* values) {
  if constexpr (count == 1) {
    return values[0] + from_lane_xor<16>(values[0]);
  } else {
    constexpr u32 kHalf = count / 2;
    UNROLL for (u32 i = 0; i < kHalf; ++i) {
      const float low = values[i], high = values[i + kHalf];
      values[i] = (lane() & kHalf ? high : low) + from_lane_xor<kHalf>(lane() & kHalf ? low : high);
    }
    return wave_sums<kHalf>(values);
  }
}

// What the wave's own row gives to itself and to the later rows. Matches that do not count are zero.
DEVICE void relate_row(DeltaChunk& chunk, u32 begin, u32 end) {
  float key[kLaneChannels], matches[2 * kRowsInChunk] = {};
  UNROLL for (u32 j = 0; j < kLaneChannels; ++j) key[j] = chunk.keys[wave()][channel(j)];
  if (begin <= wave() && wave() < end) {
    float decay[kLaneChannels] = {1, 1, 1, 1};
    ROLLED for (u32 t = 0; t <= wave(); ++t) {
      UNROLL for (u32 j = 0; j < kLaneChannels; ++j) decay[j] *= chunk.decays[t][channel(j)];
    }
    UNROLL for (u32 j = 0; j < kLaneChannels; ++j) {
      chunk.state_keys[wave()][channel(j)] = key[j] * decay[j];
      chunk.state_queries[wave()][channel(j)] = chunk.queries[wave()][channel(j)] * decay[j];
      if (wave() == kRowsInChunk - 1) chunk.total_decay[channel(j)] = decay[j];
    }
  }
  UNROLL for (u32 t = 0; t < kRowsInChunk; ++t) {
    if (t < wave() || t >= end) continue;
    UNROLL for (u32 j = 0; j < kLaneChannels; ++j) {
      const float decay = chunk.decays[t][channel(j)];
      key[j] *= t > wave() ? decay : 1;
    }
    if (t < begin) continue;
    UNROLL for (u32 j = 0; j < kLaneChannels; ++j) {
      matches[t] = fma(key[j], chunk.keys[t][channel(j)], matches[t]);
      matches[kRowsInChunk + t] = fma(key[j], chunk.queries[t][channel(j)], matches[kRowsInChunk + t]);
    }
  }
  const float match = wave_sums<2 * kRowsInChunk>(matches);
  if (lane() < 2 * kRowsInChunk) chunk.matches[lane() / kRowsInChunk][lane() % kRowsInChunk][wave()] = match;
  UNROLL for (u32 j = 0; j < kLaneChannels; ++j) chunk.decayed_keys[wave()][channel(j)] = key[j];
}

// A wave's rows of S. Those past the key's width hold zeros.
struct WaveState {
  float values[kWaveChannels][kPanels] = {};

  DEVICE static u32 row(u32 i) { return wave() * kWaveChannels + i; }

  DEVICE void share(DeltaChunk& chunk, u32 t) const {
    float sums[2 * kPanels] = {};
    UNROLL for (u32 i = 0; i < kWaveChannels; ++i) {
      UNROLL for (u32 p = 0; p < kPanels; ++p) {
        sums[p] = fma(chunk.state_keys[t][row(i)], values[i][p], sums[p]);
        sums[kPanels + p] = fma(chunk.state_queries[t][row(i)], values[i][p], sums[kPanels + p]);
      }
    }
    UNROLL for (u32 p = 0; p < 2 * kPanels; ++p) chunk.shares[t][wave()][lane()][p] = sums[p];
  }

  DEVICE void move_on(const DeltaChunk& chunk, const float (&updates)[kRowsInChunk][kPanels]) {
    UNROLL for (u32 i = 0; i < kWaveChannels; ++i) {
      UNROLL for (u32 p = 0; p < kPanels; ++p) values[i][p] *= chunk.total_decay[row(i)];
    }
    UNROLL for (u32 t = 0; t < kRowsInChunk; ++t) {
      UNROLL for (u32 i = 0; i < kWaveChannels; ++i) {
        UNROLL for (u32 p = 0; p < kPanels; ++p) values[i][p] =
            fma(chunk.decayed_keys[t][row(i)], updates[t][p], values[i][p]);
      }
    }
  }
};

// Every wave solves for U, which is cheaper than to pass it round. Later rows add exactly 0.
DEVICE void solve(const DeltaChunk& chunk, float (&updates)[kRowsInChunk][kPanels], float (&out)[kPanels]) {
  UNROLL for (u32 t = 0; t < kRowsInChunk; ++t) {
    UNROLL for (u32 p = 0; p < kPanels; ++p) {
      float& update = updates[t][p] = chunk.residues[t][lane()][p];
      UNROLL for (u32 i = 0; i < t; ++i) update = fma(-chunk.matches[0][t][i], updates[i][p], update);
      update *= chunk.strengths[t];
      out[p] = fma(chunk.matches[1][wave()][t], update, out[p]);
    }
  }
}

struct RowInputs {
  LaneChannels key, query, decays;
  float strength, values[kPanels];
};

}  // namespace

// Grid: sequences, heads, groups of kDeltaPanels panels. A panel that does not exist repeats the one before.
KERNEL(delta_net) {
  DeltaChunk& chunk = large_shared<DeltaChunk>();
  const i32 first_row = *op.state.starts.row<i32>(grid_x()), stop = *op.state.starts.row<i32>(grid_x() + 1);
  if (first_row == stop) return;
  const u32 key_width = op.key_width, value_width = u32(op.out.width) / u32(op.strengths.width);
  const u32 key_column = grid_y() * key_width % u32(op.keys.width), last_panel = (value_width - 1) / 32;
  const auto panel = [](u32 p) { return grid_z() * kPanels + p; };
  const auto column = [&](u32 p) {
    return grid_y() * value_width + min(32 * panel(p) + lane(), value_width - 1);
  };
  const u32 position = *op.positions.row<u32>(first_row), earlier_rows = position % kRowsInChunk;
  float* const entry = reinterpret_cast<float*>(entry_of(op.state, grid_x(), op.first_head + grid_y()));
  // Rows are 32 apart. Row `key_width` is the first of the updates.
  const auto stored = [&](u32 row, u32 p) {
    return entry + ((min(panel(p), last_panel) * (key_width + kRowsInChunk) + row) * 32 + lane());
  };
  const Decays decays(op);
  RowInputs next;
  const auto fetch = [&](i32 chunk_row) {
    const u32 row = min(max<i32>(chunk_row + wave(), first_row), stop - 1);
    next.key.fetch(op.keys.row(row) + key_column, key_width);
    next.query.fetch(op.queries.row(row) + key_column, key_width);
    next.decays = decays.fetch(op.decays.row(row));
    next.strength = op.strengths.row(row)[grid_y()];
    UNROLL for (u32 p = 0; p < kPanels; ++p) next.values[p] = op.values.row(row)[column(p)];
  };
  fetch(first_row - earlier_rows);

  WaveState state;
  if (position >= kRowsInChunk) {
    UNROLL for (u32 i = 0; i < kWaveChannels; ++i) {
      UNROLL for (u32 p = 0; p < kPanels; ++p) state.values[i][p] =
          state.row(i) < key_width ? stored(state.row(0), p)[32 * i] : 0;
    }
  }
  if (wave() < earlier_rows) {
    const u32 earlier = position - earlier_rows + wave();
    next.key.fetch(ring_row(op.earlier_keys, grid_x(), earlier) + key_column, key_width);
    next.decays = decays.fetch(ring_row(op.earlier_decays, grid_x(), earlier));
    UNROLL for (u32 p = 0; p < kPanels; ++p) next.values[p] = *stored(key_width + wave(), p);
  }

  u32 begin = earlier_rows;
  ROLLED for (i32 chunk_row = first_row - earlier_rows; chunk_row < stop;
              chunk_row += kRowsInChunk, begin = 0) {
    const u32 end = min<i32>(kRowsInChunk, stop - chunk_row);
    const bool is_new = begin <= wave() && wave() < end;
    const float strength = is_new ? sigmoid(next.strength) : 1;
    float residues[kPanels], out[kPanels] = {};
    UNROLL for (u32 p = 0; p < kPanels; ++p) residues[p] = wave() < end ? next.values[p] : 0;
    if (wave() < end) {
      next.key.put_unit_length(chunk.keys[wave()], key_width, 1);
      if (is_new) next.query.put_unit_length(chunk.queries[wave()], key_width, 1 / sqrt(key_width));
      decays.put(chunk.decays[wave()], next.decays);
    }
    if (chunk_row + i32(kRowsInChunk) < stop) fetch(chunk_row + kRowsInChunk);
    barrier();

    relate_row(chunk, begin, end);
    if (lane() == 0) chunk.strengths[wave()] = strength;
    barrier();

    ROLLED for (u32 t = begin; t < end; ++t) state.share(chunk, t);
    barrier();

    if (is_new) {
      float sums[2 * kPanels] = {};
      UNROLL for (u32 w = 0; w < kRowsInChunk; ++w) {
        UNROLL for (u32 p = 0; p < 2 * kPanels; ++p) sums[p] += chunk.shares[wave()][w][lane()][p];
      }
      UNROLL for (u32 p = 0; p < kPanels; ++p) residues[p] -= sums[p], out[p] = sums[kPanels + p];
    }
    UNROLL for (u32 p = 0; p < kPanels; ++p) chunk.residues[wave()][lane()][p] = residues[p];
    barrier();

    float updates[kRowsInChunk][kPanels];
    solve(chunk, updates, out);
    UNROLL for (u32 p = 0; p < kPanels; ++p) {
      // The sum is never a negative zero.
      if (is_new && 32 * panel(p) + lane() < value_width)
        op.out.row(chunk_row + wave())[column(p)] = out[p] + 0.0f;
      if (end == kRowsInChunk || wave() || panel(p) > last_panel) continue;
      UNROLL for (u32 t = 0; t < kRowsInChunk; ++t) stored(key_width, p)[32 * t] = updates[t][p];
    }
    if (end == kRowsInChunk) state.move_on(chunk, updates);
  }

  if (earlier_rows + stop - first_row < kRowsInChunk) return;
  UNROLL for (u32 i = 0; i < kWaveChannels; ++i) {
    UNROLL for (u32 p = 0; p < kPanels; ++p) {
      if (state.row(i) < key_width && panel(p) <= last_panel)
        stored(state.row(0), p)[32 * i] = state.values[i][p];
    }
  }
}

}  // namespace haloq::gpu
