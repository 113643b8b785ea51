// Copying, and converting between formats.
#include "values.h"

namespace haloq::gpu {
namespace {

// Visits this thread's share of the workgroup's chunk, in whole pieces of 16 bytes and then single bytes.
template <class Piece, class Byte>
DEVICE void for_bytes(i64 bytes, Piece piece, Byte byte) {
  const i64 start = i64(grid_y()) * kSpanChunkBytes;
  if (start >= bytes) return;
  const u32 count = min<i64>(bytes - start, kSpanChunkBytes);
  UNROLL for (u32 i = 0; i < kSpanChunkBytes / 4096; ++i) {
    const u32 offset = 4096 * i + 16 * thread();
    if (offset + 16 <= count) piece(start + offset);
  }
  if (thread() < count % 16) byte(start + count / 16 * 16 + thread());
}

// The code of the nearest small float, ties to even, saturating.
template <u32 mantissa_bits, u32 bias, u32 largest_code, u32 sign_bit>
DEVICE u32 nearest_code(float x) {
  // Adding this leaves the value, counted in the steps of its binade, in the low bits.
  const u32 exponent = max(bits_of(min(abs(x), 1024.f)) >> 23, 128 - bias);
  const u32 steps = bits_of(min(abs(x), 1024.f) + float_of((exponent + 23 - mantissa_bits) << 23)) & 255;
  const u32 code = ((exponent - (128 - bias)) << mantissa_bits) + steps;
  return min(code, largest_code) | (bits_of(x) >> 31) * sign_bit;
}
DEVICE u32 to_e4m3(float x) { return nearest_code<3, 7, 126, 128>(x); }
DEVICE u32 to_e2m1(float x) { return nearest_code<1, 1, 7, 8>(x); }

DEVICE u16 to_bf16(float x) {
  const u32 bits = bits_of(clamp(x, float_of(0x7f7f0000)));
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The least power of two that is at least x.
DEVICE u32 e8m0_above(float x) { return (bits_of(x) + 0x7fffff) >> 23; }

DEVICE float largest_of(const float* x, u32 count) {
  float largest = 0;
  for (u32 i = 0; i < count; ++i) largest = max(largest, abs(x[i]));
  return largest;
}

DEVICE void pack_e4m3(u8* codes, u8* scale, const float* x, u32 count) {
  const u32 exponent = e8m0_above(max(largest_of(x, count), 1e-4f) / 448);
  *scale = exponent;
  for (u32 i = 0; i < count; ++i) codes[i] = to_e4m3(x[i] * from_e8m0(254 - exponent));
}

DEVICE void pack_e2m1(u8* codes, const float* x, float low_scale, float high_scale) {
  for (u32 i = 0; i < 16; ++i) codes[i] = to_e2m1(x[i] / low_scale) | to_e2m1(x[16 + i] / high_scale) << 4;
}

// Values 32 * run and on.
DEVICE void pack_run(Type type, u8* out, const float* x, u32 width, u32 run) {
  const u32 first = 32 * run, head = width - kBf16Tail;
  x += first;
  if (type == Type::E4M3_32) {
    pack_e4m3(out + first, out + width + run, x, 32);
  } else if (type == Type::E2M1_16) {
    const u32 low = to_e4m3(max(largest_of(x, 16), 6 * 0x1p-9f) / 6);
    const u32 high = to_e4m3(max(largest_of(x + 16, 16), 6 * 0x1p-9f) / 6);
    store<u16>(out + width / 2 + 2 * run, low | high << 8);
    pack_e2m1(out + first / 2, x, from_e4m3(low), from_e4m3(high));
  } else if (type == Type::E2M1_32) {
    const u32 exponent = e8m0_above(max(largest_of(x, 32), 6 * 0x1p-126f) / 6);
    out[width / 2 + run] = exponent;
    pack_e2m1(out + first / 2, x, from_e8m0(exponent), from_e8m0(exponent));
  } else if (first >= head) {
    for (u32 i = 0; i < 32; ++i) store(out + 2 * (first - head + i), to_bf16(x[i]));
  } else if (run % 2 == 0) {
    pack_e4m3(out + 2 * kBf16Tail + first, out + 2 * kBf16Tail + head + run / 2, x, 64);
  }
}

}  // namespace

KERNEL(copy) {
  const Span span = op.spans[grid_x()];
  for_bytes(
      span.bytes, [&](i64 i) { store(span.to + i, load<u32x4>(span.from + i)); },
      [&](i64 i) { span.to[i] = span.from[i]; });
}

// Takes rows of bytes. Grid: rows, chunks of kSpanChunkBytes.
KERNEL(zero) {
  u8* row = op.out.row<u8>(grid_x());
  for_bytes(op.out.width, [&](i64 i) { store(row + i, u32x4{}); }, [&](i64 i) { row[i] = 0; });
}

KERNEL(gather) {
  const Type type = op.table.type;
  const u8* row = op.table.row<u8>(op.ids ? *op.ids.row<i32>(grid_x()) : grid_x());
  const u32 width = op.out.width, end = min(width, (grid_y() + 1) * kChunk);
  float* out = op.out.row(grid_x());
  if (!is_quantised(type)) {
    for (u32 i = grid_y() * kChunk + thread(); i < end; i += 256) out[i] = entry_at(type, row, width, i);
  } else if (const u32 first = grid_y() * kChunk + 32 * thread(); first < end) {
    for_run(type, row, width, first, [&](u32 i, float value) { out[first + i] = value; });
  }
}

// Grid: rows.
KERNEL(pack) {
  const Type type = op.out.type;
  const u32 width = op.out.width;
  const float* x = op.x.row(grid_x());
  u8* out = op.out.row<u8>(grid_x());
  if (type == Type::F32) {
    for (u32 i = thread(); i < width; i += 32) store(out + 4 * i, x[i]);
  } else if (type == Type::BF16) {
    for (u32 i = thread(); i < width; i += 32) store(out + 2 * i, to_bf16(x[i]));
  } else {
    if (thread() == 0) store<u32>(out + row_bytes(type, width) - 4, 0);  // covers the padding
    barrier();
    for (u32 run = thread(); run < width / 32; run += 32) pack_run(type, out, x, width, run);
  }
}

}  // namespace haloq::gpu
