// The gated delta net, a chunk at a time. With G the product of the chunk's decays so far, and K the chunk's
// keys, each decayed since its own row, the state is diag(G) S + K'U. So S'k and S'q need one reading of S.
//
// A wave has two parts to play. It prepares one row of the chunk, with the key's channels in its lanes. And
// it keeps some rows of S in registers, with a column in each lane.
#include "recent.h"

namespace haloq::gpu {
namespace {

constexpr u32 kRowsInChunk = kDeltaChunk;
constexpr u32 kLaneChannels = kLargestDeltaKeyWidth / 32;
constexpr u32 kWaveChannels = kLargestDeltaKeyWidth / kRowsInChunk;
static_assert(kDeltaColumns == 32);

// Channels past the key's width hold zeros.
struct alignas(16) DeltaChunk {
  using Channels = float[kLargestDeltaKeyWidth];
  Channels keys[kRowsInChunk], queries[kRowsInChunk], decays[kRowsInChunk];
  Channels state_keys[kRowsInChunk], state_queries[kRowsInChunk];  // each row's G k and G q, which meet S
  Channels total_decay, decayed_keys[kRowsInChunk];                // G and K at the chunk's end
  float key_matches[kRowsInChunk][kRowsInChunk];                   // each row's K k, which meets U
  float query_matches[kRowsInChunk][kRowsInChunk];
  float strengths[kRowsInChunk];
  float shares[2][kRowsInChunk][kRowsInChunk][32];  // of S'Gk and S'Gq: by row, then by wave
  float residues[kRowsInChunk][32];                 // v - S'Gk, or u for a row of an earlier pass
};

DEVICE void put_unit_length(float* out, const float* x, u32 width, float factor) {
  float values[kLaneChannels], squares = 0;
  UNROLL for (u32 j = 0; j < kLaneChannels; ++j) {
    values[j] = lane() + 32 * j < width ? x[lane() + 32 * j] : 0;
    squares = fma(values[j], values[j], squares);
  }
  factor /= sqrt(wave_sum(squares) + 1e-6f);
  UNROLL for (u32 j = 0; j < kLaneChannels; ++j) out[lane() + 32 * j] = values[j] * factor;
}

DEVICE void put_decays(float* out, const DeltaNet& op, const float* logits) {
  const u32 width = op.decays.width == op.strengths.width ? 1 : op.key_width;
  const float rate = op.rates.row(0)[grid_y()];
  float decay = 0;
  ROLLED for (u32 j = 0; j < kLaneChannels; ++j) {
    if (32 * j < width) {
      const u32 at = grid_y() * width + min(lane() + 32 * j, width - 1);
      const float z = logits[at] + op.biases.row(0)[at];
      decay = exp(op.least_log_decay == 0 ? rate * softplus(z) : op.least_log_decay * sigmoid(-rate * z));
    }
    out[lane() + 32 * j] = decay;
  }
}

// What the wave's own row gives to itself and to the later rows. Matches that do not count are zero.
DEVICE void relate_row(DeltaChunk& chunk, u32 begin, u32 end) {
  if (lane() < kRowsInChunk) chunk.key_matches[lane()][wave()] = chunk.query_matches[lane()][wave()] = 0;
  if (wave() >= end) return;
  float key[kLaneChannels];
  UNROLL for (u32 j = 0; j < kLaneChannels; ++j) {
    const u32 i = lane() + 32 * j;
    key[j] = chunk.keys[wave()][i];
    if (wave() < begin) continue;
    float decay = 1;
    ROLLED for (u32 t = 0; t <= wave(); ++t) decay *= chunk.decays[t][i];
    chunk.state_keys[wave()][i] = key[j] * decay;
    chunk.state_queries[wave()][i] = chunk.queries[wave()][i] * decay;
    if (wave() == kRowsInChunk - 1) chunk.total_decay[i] = decay;
  }
  ROLLED for (u32 t = wave(); t < end; ++t) {
    UNROLL for (u32 j = 0; j < kLaneChannels; ++j) key[j] *=
        t > wave() ? chunk.decays[t][lane() + 32 * j] : 1;
    if (t < begin) continue;
    float by_key = 0, by_query = 0;
    UNROLL for (u32 j = 0; j < kLaneChannels; ++j) {
      by_key = fma(key[j], chunk.keys[t][lane() + 32 * j], by_key);
      by_query = fma(key[j], chunk.queries[t][lane() + 32 * j], by_query);
    }
    by_key = wave_sum(by_key);
    by_query = wave_sum(by_query);
    if (lane() == t) chunk.key_matches[t][wave()] = by_key, chunk.query_matches[t][wave()] = by_query;
  }
  UNROLL for (u32 j = 0; j < kLaneChannels; ++j) chunk.decayed_keys[wave()][lane() + 32 * j] = key[j];
}

DEVICE float joined_shares(const float (&of_wave)[kRowsInChunk][32]) {
  float sum = 0;
  UNROLL for (u32 w = 0; w < kRowsInChunk; ++w) sum += of_wave[w][lane()];
  return sum;
}

}  // namespace

// Grid: sequences, heads, groups of kDeltaColumns columns.
KERNEL(delta_net) {
  DeltaChunk& chunk = shared<DeltaChunk>();
  const i32 first_row = *op.state.starts.row<i32>(grid_x()), stop = *op.state.starts.row<i32>(grid_x() + 1);
  if (first_row == stop) return;
  const u32 key_width = op.key_width, value_width = u32(op.out.width) / u32(op.strengths.width);
  const u32 key_column = grid_y() * key_width % u32(op.keys.width), first_channel = wave() * kWaveChannels;
  const u32 in_head = grid_z() * 32 + lane(), column = grid_y() * value_width + min(in_head, value_width - 1);
  const u32 position = *op.positions.row<u32>(first_row), earlier_rows = position % kRowsInChunk;
  float* const stored = reinterpret_cast<float*>(entry_of(op.state, grid_x(), op.first_head + grid_y())) +
                        grid_z() * 32 * (key_width + kRowsInChunk) + lane();
  float* const stored_updates = stored + key_width * 32;

  // Rows past the key's width repeat the last, and meet only zeros.
  float state[kWaveChannels] = {}, residue = 0;
  if (position >= kRowsInChunk) {
    UNROLL for (u32 i = 0; i < kWaveChannels; ++i) state[i] =
        stored[min(first_channel + i, key_width - 1) * 32];
  }
  if (wave() < earlier_rows) {
    const u32 back = earlier_rows - wave();
    residue = stored_updates[wave() * 32];
    put_unit_length(chunk.keys[wave()], ring_row(op.earlier_keys, grid_x(), position - back) + key_column,
                    key_width, 1);
    put_decays(chunk.decays[wave()], op, ring_row(op.earlier_decays, grid_x(), position - back));
  }

  u32 begin = earlier_rows;
  ROLLED for (i32 chunk_row = first_row - earlier_rows; chunk_row < stop; chunk_row += kRowsInChunk) {
    const u32 end = min<i32>(kRowsInChunk, stop - chunk_row), row = chunk_row + wave();
    const bool is_new = begin <= wave() && wave() < end;
    float strength = 1, out = 0;
    if (is_new) {
      residue = op.values.row(row)[column];
      strength = sigmoid(op.strengths.row(row)[grid_y()]);
      put_unit_length(chunk.keys[wave()], op.keys.row(row) + key_column, key_width, 1);
      put_unit_length(chunk.queries[wave()], op.queries.row(row) + key_column, key_width,
                      1 / sqrt(key_width));
      put_decays(chunk.decays[wave()], op, op.decays.row(row));
    }
    barrier();

    relate_row(chunk, begin, end);
    if (lane() == 0) chunk.strengths[wave()] = strength;
    barrier();

    ROLLED for (u32 t = begin; t < end; ++t) {
      float by_key = 0, by_query = 0;
      UNROLL for (u32 i = 0; i < kWaveChannels; ++i) {
        by_key = fma(chunk.state_keys[t][first_channel + i], state[i], by_key);
        by_query = fma(chunk.state_queries[t][first_channel + i], state[i], by_query);
      }
      chunk.shares[0][t][wave()][lane()] = by_key;
      chunk.shares[1][t][wave()][lane()] = by_query;
    }
    barrier();

    if (is_new) {
      residue -= joined_shares(chunk.shares[0][wave()]);
      out = joined_shares(chunk.shares[1][wave()]);
    }
    chunk.residues[wave()][lane()] = residue;
    barrier();

    // Every wave solves for U, which is cheaper than to pass it round. Later rows add exactly 0.
    float updates[kRowsInChunk];
    UNROLL for (u32 t = 0; t < kRowsInChunk; ++t) {
      updates[t] = chunk.residues[t][lane()];
      UNROLL for (u32 i = 0; i < t; ++i) updates[t] = fma(-chunk.key_matches[t][i], updates[i], updates[t]);
      updates[t] *= chunk.strengths[t];
      out = fma(chunk.query_matches[wave()][t], updates[t], out);
    }
    if (is_new && in_head < value_width) op.out.row(row)[column] = out + 0.0f;  // never a negative zero
    if (end == kRowsInChunk) {
      UNROLL for (u32 i = 0; i < kWaveChannels; ++i) state[i] *= chunk.total_decay[first_channel + i];
      UNROLL for (u32 t = 0; t < kRowsInChunk; ++t) {
        UNROLL for (u32 i = 0; i < kWaveChannels; ++i) state[i] =
            fma(chunk.decayed_keys[t][first_channel + i], updates[t], state[i]);
      }
    } else if (wave() == 0) {
      UNROLL for (u32 t = 0; t < kRowsInChunk; ++t) stored_updates[t * 32] = updates[t];
    }
    begin = 0;
    residue = 0;
  }

  if (earlier_rows + stop - first_row < kRowsInChunk) return;
  UNROLL for (u32 i = 0; i < kWaveChannels; ++i) {
    if (first_channel + i < key_width) stored[(first_channel + i) * 32] = state[i];
  }
}

}  // namespace haloq::gpu
