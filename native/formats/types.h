// Number formats and the plain view of a matrix. Free of library headers, so GPU kernels can include it.
#pragma once

#include "fp4.h"
#include "iq1.h"
#include "iq2.h"
#include "iq3.h"
#include "iq4.h"
#include "k_quants.h"
#include "linear.h"

// GGUF's block formats for weights, each named as its descriptor. All other lists of them derive from this.
// clang-format off
#define HALOQ_QUANTISED_TYPES(X) \
  X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) \
  X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) \
  X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(IQ4_NL) X(IQ4_XS) \
  X(MXFP4) X(NVFP4)
// clang-format on
#define HALOQ_WEIGHT_TYPES(X) X(F32) X(F16) X(BF16) HALOQ_QUANTISED_TYPES(X)

namespace haloq {

enum class Type : i32 {
  U8,
  I32,
  I64,
  F32,
  F16,
  BF16,

#define HALOQ_NAME(name) name,
  HALOQ_QUANTISED_TYPES(HALOQ_NAME)
#undef HALOQ_NAME

  // Packed rows of sequence state: all the codes, then all the scales, then padding to four bytes. A value is
  // its code times its block's scale. E2M1 codes come in groups of 16 bytes: the low nibbles are 16 values
  // and the high nibbles the next 16.
  E4M3_32,    // E8M0 scale for each 32 values: V4.1 window entries, and Engram rows
  E2M1_16,    // E4M3 scale for each 16 values: V4.1 global entries
  E2M1_32,    // E8M0 scale for each 32 values: index keys and queries
  E4M3_TAIL,  // V4 entries: the last 64 values as BF16 come first, then the rest with an E8M0 scale for each
              // 64
};

// The descriptor of a quantised type.
template <Type type>
struct Format;
#define HALOQ_DESCRIBE(name) \
  template <>                \
  struct Format<Type::name> : formats::name {};
HALOQ_QUANTISED_TYPES(HALOQ_DESCRIBE)
#undef HALOQ_DESCRIBE

constexpr int kBf16Tail = 64;

constexpr bool is_float(Type type) { return type >= Type::F32 && type <= Type::BF16; }
constexpr bool is_quantised(Type type) { return type > Type::BF16 && type < Type::E4M3_32; }
constexpr bool is_packed(Type type) { return type >= Type::E4M3_32; }

// The width of a row must be a multiple of this.
constexpr i64 block_values(Type type) {
  switch (type) {
    case Type::U8:
    case Type::I32:
    case Type::I64:
    case Type::F32:
    case Type::F16:
    case Type::BF16:
      return 1;
    case Type::E4M3_32:
    case Type::E2M1_16:
      return 32;
    case Type::E2M1_32:
    case Type::E4M3_TAIL:
      return 64;
#define HALOQ_CASE(name) \
  case Type::name:       \
    return formats::name::kValues;
      HALOQ_QUANTISED_TYPES(HALOQ_CASE)
#undef HALOQ_CASE
  }
  __builtin_unreachable();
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
    case Type::E4M3_32:
      return (width + width / 32 + 3) & ~3;
    case Type::E2M1_16:
      return (width / 2 + width / 16 + 3) & ~3;
    case Type::E2M1_32:
      return (width / 2 + width / 32 + 3) & ~3;
    case Type::E4M3_TAIL:
      return (width + kBf16Tail + (width - kBf16Tail) / 64 + 3) & ~3;
#define HALOQ_CASE(name) \
  case Type::name:       \
    return width / formats::name::kValues * formats::name::kBytes;
      HALOQ_QUANTISED_TYPES(HALOQ_CASE)
#undef HALOQ_CASE
  }
  __builtin_unreachable();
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
