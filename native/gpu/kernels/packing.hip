// Rounding rows to the formats of sequence state, and putting them in pages.
#include "values.h"

namespace haloq::gpu {
namespace {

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

DEVICE u32 to_bf16(float x) {
  const u32 bits = bits_of(clamp(x, float_of(0x7f7f0000)));
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

struct Four {
  float values[4];

  template <class Code>
  DEVICE u32 bytes(Code code_of) const {
    u32 word = 0;
    UNROLL for (u32 i = 0; i < 4; ++i) word |= code_of(values[i]) << 8 * i;
    return word;
  }
  DEVICE u32x2 as_bf16() const {
    return u32x2{to_bf16(values[0]) | to_bf16(values[1]) << 16, to_bf16(values[2]) | to_bf16(values[3])
                                                                                         << 16};
  }
};

// A lane has four values from `first` on, so the lanes of a block stand side by side.
DEVICE void pack_four(Type type, u8* out, Four x, u32 width, u32 first) {
  float of_16 = 0;
  UNROLL for (const float value : x.values) of_16 = max(of_16, abs(value));
  of_16 = max(of_16, from_lane_xor<1>(of_16));
  of_16 = max(of_16, from_lane_xor<2>(of_16));
  const float of_32 = max(of_16, from_lane_xor<4>(of_16)), of_64 = max(of_32, from_lane_xor<8>(of_32));
  if (type == Type::E2M1_16 || type == Type::E2M1_32) {
    const bool short_blocks = type == Type::E2M1_16;
    const u32 code =
        short_blocks ? to_e4m3(max(of_16, 6 * 0x1p-9f) / 6) : e8m0_above(max(of_32, 6 * 0x1p-126f) / 6);
    const float scale = short_blocks ? from_e4m3(code) : from_e8m0(code);
    const u32 own = x.bytes([&](float value) { return to_e2m1(value / scale); });
    const u32 both = own | from_lane_xor<4>(own) << 4;
    if (first >= width) return;
    if (first % 32 < 16) store(out + first / 32 * 16 + first % 16, both);
    if (first % (short_blocks ? 16 : 32) == 0) out[width / 2 + first / (short_blocks ? 16 : 32)] = code;
    return;
  }
  const bool has_tail = type == Type::E4M3_TAIL;
  const u32 head = has_tail ? width - kBf16Tail : width, block = has_tail ? 64 : 32;
  if (first >= width) return;
  if (first >= head) return store(out + 2 * (first - head), x.as_bf16());
  const u32 exponent = e8m0_above(max(has_tail ? of_64 : of_32, 1e-4f) / 448);
  u8* codes = out + has_tail * 2 * kBf16Tail;
  store(codes + first, x.bytes([&](float value) { return to_e4m3(value * from_e8m0(254 - exponent)); }));
  if (first % block == 0) codes[head + first / block] = exponent;
}

// For workgroups of kPackThreads.
DEVICE void pack_row(Type type, u8* out, const float* x, u32 width) {
  if (!is_packed(type)) {
    for_row<16, kPackThreads>(
        width, [&](u32 i) { return x[i]; },
        [&](u32 i, float value) {
          type == Type::F32 ? store(out + 4 * i, value) : store<u16>(out + 2 * i, to_bf16(value));
        });
    return;
  }
  if (thread() == 0) store<u32>(out + row_bytes(type, width) - 4, 0);  // covers the padding
  barrier();
  for (u32 start = 128 * wave(); start < width; start += 4 * kPackThreads) {
    const u32 first = start + 4 * lane();
    Four four;
    UNROLL for (u32 i = 0; i < 4; ++i) four.values[i] = x[min(first, width - 4) + i];
    pack_four(type, out, four, width, first);
  }
}

}  // namespace

// Grid: rows.
KERNEL(pack) { pack_row(op.out.type, op.out.row<u8>(grid_x()), op.x.row(grid_x()), op.out.width); }

// Grid: rows.
KERNEL(store_entries) {
  const i32 index = *op.indices.row<i32>(grid_x());
  if (index < 0) return;
  u8* entry = entry_of(op.entries, *op.entries.owners.row<i32>(grid_x()), index);
  pack_row(op.entries.type, entry, op.x.row(grid_x()), op.x.width);
}

// Grid: the new rows, and then each sequence's kept ones. Whoever copies a kept row also replaces it.
KERNEL(extend_recent) {
  const Pages& recent = op.recent;
  const u32 kept = recent.page_entries;
  u32 row = grid_x();
  u8* out;
  if (row < u32(op.x.rows)) {
    out = op.joined.row<u8>(row + (*recent.owners.row<u32>(row) + 1) * kept);
  } else {
    const u32 sequence = (row - u32(op.x.rows)) / kept, i = (row - u32(op.x.rows)) % kept;
    const u32 first = *recent.starts.row<u32>(sequence), rows = *recent.starts.row<u32>(sequence + 1) - first;
    if (rows == 0) return;
    out = entry_of(recent, sequence, (*op.positions.row<u32>(first) + i) % kept);
    u16* copy = op.joined.row<u16>(first + sequence * kept + i);
    const u32 shorts = row_bytes(recent.type, recent.width) / 2;
    for (u32 j = thread(); j < shorts; j += kPackThreads) copy[j] = load<u16>(out + 2 * j);
    if (i >= rows) return;
    barrier();
    row = first + i + (rows - 1 - i) / kept * kept;
  }
  pack_row(recent.type, out, op.x.row(row), op.x.width);
}

}  // namespace haloq::gpu
