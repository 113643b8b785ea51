// Number formats and the plain view of a matrix. Free of library headers, so GPU kernels can include it.
#pragma once

namespace haloq {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

enum class Type : i32 {
  U8,
  I32,
  I64,
  F32,
  F16,
  BF16,

  // GGUF's block formats for weights.
  Q8_0,
  Q2_K,
  Q4_K,
  Q6_K,
  IQ2_XXS,

  // Packed rows of sequence state: all the codes, then all the scales, then padding to four bytes. A value is
  // its code times its block's scale. E2M1 codes come in groups of 16 bytes: the low nibbles are 16 values
  // and the high nibbles the next 16.
  E4M3_32,    // E8M0 scale for each 32 values: V4.1 window entries, and Engram rows
  E2M1_16,    // E4M3 scale for each 16 values: V4.1 global entries
  E2M1_32,    // E8M0 scale for each 32 values: index keys and queries
  E4M3_TAIL,  // V4 entries: the last 64 values as BF16 come first, then the rest with an E8M0 scale for each
              // 64
};

#define HALOQ_WEIGHT_TYPES(X) X(F32) X(F16) X(BF16) X(Q8_0) X(Q2_K) X(Q4_K) X(Q6_K) X(IQ2_XXS)

constexpr int kBf16Tail = 64;

constexpr bool is_float(Type type) { return type >= Type::F32 && type <= Type::BF16; }
constexpr bool is_quantised(Type type) { return type >= Type::Q8_0 && type <= Type::IQ2_XXS; }
constexpr bool is_packed(Type type) { return type >= Type::E4M3_32; }

// The width of a row must be a multiple of this.
constexpr i64 block_values(Type type) {
  if (type == Type::Q8_0 || type == Type::E4M3_32 || type == Type::E2M1_16) return 32;
  return is_packed(type) ? 64 : is_quantised(type) ? 256 : 1;
}

constexpr i64 row_bytes(Type type, i64 width) {
  switch (type) {
    case Type::U8:
      return width;
    case Type::F16:
    case Type::BF16:
      return width * 2;
    case Type::I32:
    case Type::F32:
      return width * 4;
    case Type::I64:
      return width * 8;
    case Type::Q8_0:
      return width / 32 * 34;
    case Type::Q2_K:
      return width / 256 * 84;
    case Type::Q4_K:
      return width / 256 * 144;
    case Type::Q6_K:
      return width / 256 * 210;
    case Type::IQ2_XXS:
      return width / 256 * 66;
    case Type::E4M3_32:
      return (width + width / 32 + 3) & ~3;
    case Type::E2M1_16:
      return (width / 2 + width / 16 + 3) & ~3;
    case Type::E2M1_32:
      return (width / 2 + width / 32 + 3) & ~3;
    case Type::E4M3_TAIL:
      return (width + kBf16Tail + (width - kBf16Tail) / 64 + 3) & ~3;
  }
  return 0;
}

// Rows in a back end's memory. An optional operand that is absent has no data.
struct View {
  u8* data = nullptr;
  i64 rows = 0;
  i64 width = 0;   // in values
  i64 stride = 0;  // in bytes
  Type type = Type::U8;

  template <class T = float>
  constexpr T* row(i64 index) const {
    return static_cast<T*>(static_cast<void*>(data + index * stride));
  }
  constexpr explicit operator bool() const { return data != nullptr; }
};

}  // namespace haloq
