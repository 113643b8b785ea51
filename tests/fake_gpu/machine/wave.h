// The state of one wave of 32 lanes, and the instructions that change it.
#pragma once

#include <bit>
#include <map>

#include "runtime/arithmetic.h"

namespace fake_gpu {

template <class T>
using Lanes = std::array<T, 32>;

constexpr u32 kVcc = 106, kExec = 126;

// translator.py writes these fields in this order.
struct Operand {
  char kind = 'c';  // v for a vector register, s for a scalar one, c for a constant
  u32 index = 0;
  u32 registers = 0;
  bool high = false;  // the upper 16 bits
  bool negate = false;
  bool absolute = false;
  u64 value = 0;
  u32 half_value = 0;  // what the constant is to an instruction on F16
};

struct Wave;
struct Instruction;
using Handler = void (*)(Wave&, const Instruction&);
using Handlers = std::map<std::string, Handler>;

struct Instruction {
  Handler run;
  u32 cycles;
  u32 bytes;
  i32 offset = 0;     // of an address, or the index of a branch's target
  u32 relations = 0;  // for which a comparison holds: 1 less, 2 equal, 4 greater, 8 unordered
  u32 row_xmask = 0;
  u32 op_sel = 0;  // one bit for each source
  u32 op_sel_hi = 0;
  u32 neg_lo = 0;
  u32 neg_hi = 0;
  std::array<Operand, 5> operands;
};

struct Wave {
  enum class State { Running, AtBarrier, Ended };

  alignas(32) Lanes<u32> vector[257];  // the last is the translator's own
  u32 scalar[128];
  bool scc;
  u32 next;
  State state;
  u64 image_address;
  std::vector<u8>* shared;

  u32 exec() const { return scalar[kExec]; }

  u64 read_scalar(const Operand& from) const {
    if (from.kind != 's') return from.value;
    return from.registers == 1 ? scalar[from.index] : scalar[from.index] | u64{scalar[from.index + 1]} << 32;
  }

  // A target of `null` arrives as a constant.
  void write_scalar(const Operand& to, u64 value) {
    if (to.kind != 's') return;
    scalar[to.index] = value;
    if (to.registers == 2) scalar[to.index + 1] = value >> 32;
  }

  // One 32-bit word of an operand.
  Lanes<u32> read(const Operand& from, u32 word = 0) const;
  // Only in the active lanes, and only these bits.
  void write(u32 index, const Lanes<u32>& values, u32 bits = ~0u);
};

template <class T>
u32 relation(T a, T b) {
  return a < b ? 1 : a == b ? 2 : a > b ? 4 : 8;
}

// Conversions saturate, and turn a NaN into zero.
inline u32 to_unsigned(float x) { return x >= 0x1p32f ? ~0u : x > 0 ? u32(x) : 0; }
inline i32 to_signed(float x) {
  return x >= 0x1p31f ? 0x7fffffff : x > -0x1p31f ? i32(x) : x < 0 ? 1u << 31 : 0;
}

void add_scalar_handlers(Handlers& handlers);
void add_vector_handlers(Handlers& handlers);
void add_memory_handlers(Handlers& handlers);

}  // namespace fake_gpu
