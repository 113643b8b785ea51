// Sixteen values of sequence state or queries at a time, as F16. They come from normalised vectors, so they
// are in range, and the packed formats lose nothing.
#pragma once

#include "values.h"

namespace haloq::gpu {

constexpr float kLargestHalf = 65504;

DEVICE u32 both_halves(float x) { return to_halves(x, x); }

// The bytes of a word as the high bytes of four halves.
DEVICE u32x2 as_high_bytes(u32 word) {
  return u32x2{pick_bytes(0, word, 0x01040004), pick_bytes(0, word, 0x03040204)};
}

DEVICE Halves f32_halves(const void* values) {
  Halves out;
  UNROLL for (int i = 0; i < 8; ++i) {
    const float* pair = static_cast<const float*>(values) + 2 * i;
    out[i] = to_halves(clamp(pair[0], kLargestHalf), clamp(pair[1], kLargestHalf));
  }
  return out;
}

DEVICE u32 bf16_pair(u32 word) {
  return to_halves(clamp(from_bf16(word), kLargestHalf), clamp(float_of(word & 0xffff0000), kLargestHalf));
}

DEVICE Halves bf16_halves(Halves out) {
  UNROLL for (int i = 0; i < 8; ++i) out[i] = bf16_pair(out[i]);
  return out;
}

DEVICE Halves e4m3_halves(u32x4 words, float scale) {
  const u32 factor = both_halves(min(scale * 256, kLargestHalf));
  Halves out;
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32 pair = as_high_bytes(words[i / 2])[i % 2];
    out[i] = multiply_halves((pair >> 1 & 0x3f803f80) | (pair & 0x80008000), factor);
  }
  return out;
}

DEVICE Halves e2m1_halves(u32x4 codes, u32 chunk, float scale) {
  const u32x4 words = codes >> chunk % 2 * 4;
  const u32 factor = both_halves(min(scale, 8192.f));
  Halves out;
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32 magnitudes = pick_bytes(0x46444240, 0x3e3c3800, words[i / 2] & 0x07070707);
    out[i] = multiply_halves(as_high_bytes(magnitudes | (words[i / 2] << 4 & 0x80808080))[i % 2], factor);
  }
  return out;
}

// Values 16 * chunk and on of an index key or query.
DEVICE Halves key_halves(Type type, const u8* row, u32 width, u32 chunk) {
  if (type == Type::F32) return f32_halves(row + 64 * chunk);
  return e2m1_halves(load<u32x4>(row + chunk / 2 * 16), chunk, from_e8m0(row[width / 2 + chunk / 2]));
}

// The same of any entry, in two steps, so that the loads of the usual types can go ahead of their use.
template <u32 count>
class EntryChunks {
 public:
  template <class Chunk>
  DEVICE void fetch(Type type, const u8* row, u32 width, Chunk chunk_of) {
    const auto coded = [&](u32 i, u32 codes, u32 scale) {
      low_[i] = load<u32x4>(row + codes), high_[i][0] = row[scale];
    };
    row_ = row;
    if (type == Type::E4M3_32) {
      UNROLL for (u32 i = 0; i < count; ++i) coded(i, 16 * chunk_of(i), width + chunk_of(i) / 2);
    } else if (type == Type::E2M1_16) {
      UNROLL for (u32 i = 0; i < count; ++i) coded(i, chunk_of(i) / 2 * 16, width / 2 + chunk_of(i));
    } else if (type == Type::BF16) {
      UNROLL for (u32 i = 0; i < count; ++i) low_[i] = load<u32x4>(row + 32 * chunk_of(i)),
                                             high_[i] = load<u32x4>(row + 32 * chunk_of(i) + 16);
    }
  }

  // Calls put(i, halves).
  template <class Chunk, class Put>
  DEVICE void unpack(Type type, u32 width, Chunk chunk_of, Put put) const {
    if (type == Type::E4M3_32) {
      UNROLL for (u32 i = 0; i < count; ++i) put(i, e4m3_halves(low_[i], from_e8m0(high_[i][0])));
    } else if (type == Type::E2M1_16) {
      UNROLL for (u32 i = 0; i < count; ++i)
          put(i, e2m1_halves(low_[i], chunk_of(i), from_e4m3(high_[i][0])));
    } else if (type == Type::BF16) {
      UNROLL for (u32 i = 0; i < count; ++i) put(i, bf16_halves(join(low_[i], high_[i])));
    } else {
      ROLLED for (u32 i = 0; i < count; ++i) put(i, read_now(type, width, chunk_of(i)));
    }
  }

 private:
  DEVICE Halves read_now(Type type, u32 width, u32 chunk) const {
    if (type != Type::E4M3_TAIL) return key_halves(type, row_, width, chunk);
    const u32 head = width - kBf16Tail;
    if (16 * chunk >= head) return bf16_halves(load<Halves>(row_ + 2 * (16 * chunk - head)));
    const u8* codes = row_ + 2 * kBf16Tail;
    return e4m3_halves(load<u32x4>(codes + 16 * chunk), from_e8m0(codes[head + chunk / 4]));
  }

  const u8* row_;
  u32x4 low_[count] = {}, high_[count] = {};  // codes, and then a scale; or sixteen BF16 values
};

}  // namespace haloq::gpu
