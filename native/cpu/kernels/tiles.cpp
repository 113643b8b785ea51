#include "cpu/kernels/tiles.h"

namespace haloq::cpu::HALOQ_ISA {
namespace {

// The part of the sums that is held in registers.
template <int kRows, int kVectors>
struct Tile {
  Floats at[kRows][kVectors];

  static INLINE int lanes(const Sums& sums, int vector) {
    return greater<i64>(0, lesser<i64>(kLanes, sums.columns - vector * kLanes));
  }
  INLINE explicit Tile(const Sums& sums) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        at[row][v] =
            sums.resume ? load_some(sums.data + row * sums.stride + v * kLanes, lanes(sums, v)) : Floats{};
      }
    }
  }
  INLINE void store_to(const Sums& sums) const {
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        store_some(sums.data + row * sums.stride + v * kLanes, at[row][v], lanes(sums, v));
      }
    }
  }
};

template <Coding kCoding>
INLINE Ints cancel_offset(const InputBlock& x) {
  if (kCoding == Coding::Full && kFullOffset != 0) return splat(x.sum_by_minus_128);
  return kCoding == Coding::Centred ? splat(x.sum_by_minus_128) >> 1 : Ints{};
}

template <Coding kCoding, int kRows>
void block_tile(const Sums sums, const InputBlock* x, i64 x_stride, const WeightBlock* panel, i64 blocks,
                ReadAhead& shared_ahead) {
  constexpr int kParts = kCoding == Coding::Split ? 2 : 1, kWords = kBlock / 4 / kParts;
  Tile<kRows, kPanelVectors> tile(sums);
  ReadAhead ahead = shared_ahead;
  for (; blocks > 0; --blocks, ++x, panel += kPanelVectors) {
    ahead.step();
    UNROLL for (int part = 0; part < kParts; ++part) {
      Ints dots[kRows][kPanelVectors];
      UNROLL for (int row = 0; row < kRows; ++row) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[row][v] =
            cancel_offset<kCoding>(x[row * x_stride]);
      }
      UNROLL for (int word = part * kWords; word < (part + 1) * kWords; ++word) {
        UNROLL for (int row = 0; row < kRows; ++row) {
          const Ints inputs = splat(load<i32>(x[row * x_stride].codes + 4 * word));
          UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            dots[row][v] = kCoding == Coding::Full ? dot_full(dots[row][v], panel[v].codes[word], inputs)
                                                   : dot_small(dots[row][v], panel[v].codes[word], inputs);
          }
        }
      }
      UNROLL for (int row = 0; row < kRows; ++row) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          tile.at[row][v] =
              fma(to_floats(dots[row][v]), panel[v].scale[part] * x[row * x_stride].scale, tile.at[row][v]);
        }
      }
    }
    if (kCoding != Coding::Affine && kCoding != Coding::Split) continue;
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats half_sum = splat(x[row * x_stride].negated_half_sums[half]);
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          tile.at[row][v] = fma(panel[v].minimum[half], half_sum, tile.at[row][v]);
        }
      }
    }
  }
  tile.store_to(sums);
  shared_ahead = ahead;
}

template <Coding kCoding>
void block_tiles(Sums sums, const InputBlock* x, i64 x_stride, const WeightBlock* panel, i64 blocks,
                 ReadAhead& ahead) {
  // Tiles of nearly equal height: a last one of one or two rows would leave the multipliers waiting.
  for (i64 tiles = ceil_div(sums.rows, kIntegerTileRows); tiles > 0; --tiles) {
    const i64 rows = sums.rows > 2 * kIntegerTileRows ? kIntegerTileRows
                     : tiles == 1                     ? sums.rows
                                                      : sums.rows / 2;
    with_constant<kIntegerTileRows>(
        rows, [&](auto height) { block_tile<kCoding, height()>(sums, x, x_stride, panel, blocks, ahead); });
    sums.rows -= rows;
    sums.data += rows * sums.stride;
    x += rows * x_stride;
  }
}

INLINE Floats load_vector(const float* from) { return load<Floats>(from); }
INLINE Floats load_vector(const u16* from) { return from_halves(load<Shorts>(from)); }

template <int kRows, int kVectors, class T>
void float_tile(const Sums& sums, const Factors& a, const T* b, i64 b_stride, i64 depth, i64 ahead_bytes) {
  Tile<kRows, kVectors> tile(sums);
  for (const float* factor = a.data; depth > 0; --depth, factor += a.step, b += b_stride) {
    if constexpr (std::is_same_v<T, u16>) {
      UNROLL for (u64 byte = 0; byte < kVectors * sizeof(Shorts); byte += 64)
          prefetch(reinterpret_cast<u64>(b) + ahead_bytes + byte);
    }
    Floats vectors[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = load_vector(b + v * kLanes);
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats repeated = splat(factor[row * a.row_stride]);
      UNROLL for (int v = 0; v < kVectors; ++v) tile.at[row][v] = fma(repeated, vectors[v], tile.at[row][v]);
    }
  }
  tile.store_to(sums);
}

template <class T>
void float_tiles(const Sums& sums, const Factors& a, const T* b, i64 b_stride, i64 depth, i64 ahead_bytes) {
  for (i64 column = 0; column < sums.columns; column += kFloatTileVectors * kLanes) {
    for (i64 row = 0; row < sums.rows; row += kFloatTileRows) {
      const Sums part{sums.data + row * sums.stride + column, sums.stride, sums.rows - row,
                      sums.columns - column, sums.resume};
      with_constant<kFloatTileRows>(part.rows, [&](auto height) {
        with_constant<kFloatTileVectors>(ceil_div(part.columns, kLanes), [&](auto vectors) {
          float_tile<decltype(height)::value, vectors()>(part,
                                                         {a.data + row * a.row_stride, a.row_stride, a.step},
                                                         b + column, b_stride, depth, ahead_bytes);
        });
      });
    }
  }
}

}  // namespace

void multiply_blocks(const Sums& sums, const InputBlock* x, i64 x_stride, const WeightBlock* panel,
                     i64 blocks, Coding coding, ReadAhead& ahead) {
  switch (coding) {
    case Coding::Full:
      return block_tiles<Coding::Full>(sums, x, x_stride, panel, blocks, ahead);
    case Coding::Centred:
      return block_tiles<Coding::Centred>(sums, x, x_stride, panel, blocks, ahead);
    case Coding::Affine:
      return block_tiles<Coding::Affine>(sums, x, x_stride, panel, blocks, ahead);
    case Coding::Split:
      return block_tiles<Coding::Split>(sums, x, x_stride, panel, blocks, ahead);
  }
}

void multiply_row_q8_0(float* out, i64 count, const InputBlock* x, const PanelRows& rows, i64 blocks,
                       ReadAhead ahead) {
  for (i64 first = 0; first < count; first += kLanes) {
    const LaneRows lanes = rows.vectors[first / kLanes];
    Floats sums{};
    for (i64 block = 0, at = 0; block < blocks; ++block, at += row_bytes(Type::Q8_0, kBlock)) {
      ahead.step();
      WeightBlock weights;
      read_q8_0(weights, lanes, at);
      Ints dots = cancel_offset<Coding::Full>(x[block]);
      UNROLL for (int word = 0; word < 8; ++word) {
        dots = dot_full(dots, weights.codes[word], splat(load<i32>(x[block].codes + 4 * word)));
      }
      sums = fma(to_floats(dots), weights.scale[0] * x[block].scale, sums);
    }
    store_some(out + first, sums, lesser<i64>(kLanes, count - first));
  }
}

void multiply_floats(const Sums& sums, const Factors& a, const float* b, i64 b_stride, i64 depth) {
  float_tiles(sums, a, b, b_stride, depth, 0);
}

void multiply_floats(const Sums& sums, const Factors& a, const u16* b, i64 b_stride, i64 depth,
                     i64 ahead_bytes) {
  float_tiles(sums, a, b, b_stride, depth, ahead_bytes);
}

}  // namespace haloq::cpu::HALOQ_ISA
