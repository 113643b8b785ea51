// Scalar arithmetic and the flow of control.
#include <algorithm>
#include <cmath>

#include "machine/wave.h"

namespace fake_gpu {
namespace {

template <class T>
T read(const Wave& wave, const Operand& from) {
  if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(u32(wave.read_scalar(from)));
  return wave.read_scalar(from);
}

template <class T>
u64 bits(T value) {
  if constexpr (std::is_same_v<T, float>) return std::bit_cast<u32>(value);
  return value;
}

// The function takes the condition code, then the sources.
template <class Function, class Result, class... Sources>
void apply(Wave& wave, const Instruction& instruction, Result (Function::*)(bool&, Sources...) const) {
  [&]<std::size_t... i>(std::index_sequence<i...>) {
    const Result result = Function{}(wave.scc, read<Sources>(wave, instruction.operands[1 + i])...);
    wave.write_scalar(instruction.operands[0], bits(result));
  }(std::index_sequence_for<Sources...>{});
}

template <class Function>
Handler computing(Function) {
  return [](Wave& wave, const Instruction& instruction) { apply(wave, instruction, &Function::operator()); };
}

template <class T>
T tested(bool& scc, T result) {
  scc = result != 0;
  return result;
}

u32 carried(bool& scc, u64 result) {
  scc = result >> 32;
  return result;
}

i32 overflowed(bool& scc, i64 result) {
  scc = result != i32(result);
  return result;
}

template <class T>
void compare(Wave& wave, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  wave.scc = instruction.relations & relation(read<T>(wave, operands[0]), read<T>(wave, operands[1]));
}

template <u32 bit>
void test_bit(Wave& wave, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  wave.scc = (read<u32>(wave, operands[0]) >> read<u32>(wave, operands[1]) % 32 & 1) == bit;
}

template <class Function>
Handler saving_exec(Function) {
  return [](Wave& wave, const Instruction& instruction) {
    const u32 old = wave.exec();
    wave.scalar[kExec] = tested<u32>(wave.scc, Function{}(read<u32>(wave, instruction.operands[1]), old));
    wave.write_scalar(instruction.operands[0], old);
  };
}

template <class Condition>
Handler branching(Condition) {
  return [](Wave& wave, const Instruction& instruction) {
    if (Condition{}(wave)) wave.next = instruction.offset;
  };
}

}  // namespace

void add_scalar_handlers(Handlers& handlers) {
#define OP(name, result, ...) \
  {name, computing([]([[maybe_unused]] bool& scc, __VA_ARGS__) { return result; })}
  handlers.insert({
      OP("s_mov_b32", a, u32 a),
      OP("s_mov_b64", a, u64 a),
      OP("s_cselect_b32", scc ? a : b, u32 a, u32 b),
      OP("s_cselect_b64", scc ? a : b, u64 a, u64 b),
      OP("s_add_i32", overflowed(scc, i64{a} + b), i32 a, i32 b),
      OP("s_sub_i32", overflowed(scc, i64{a} - b), i32 a, i32 b),
      OP("s_add_u32", carried(scc, u64{a} + b), u32 a, u32 b),
      OP("s_addc_u32", carried(scc, u64{a} + b + scc), u32 a, u32 b),
      OP("s_sub_u32", carried(scc, u64{a} - b), u32 a, u32 b),
      OP("s_subb_u32", carried(scc, u64{a} - b - scc), u32 a, u32 b),
      OP("s_lshl1_add_u32", carried(scc, u64{a} * 2 + b), u32 a, u32 b),
      OP("s_lshl2_add_u32", carried(scc, u64{a} * 4 + b), u32 a, u32 b),
      OP("s_lshl3_add_u32", carried(scc, u64{a} * 8 + b), u32 a, u32 b),
      OP("s_lshl4_add_u32", carried(scc, u64{a} * 16 + b), u32 a, u32 b),
      OP("s_mul_i32", a * b, u32 a, u32 b),
      OP("s_mul_hi_u32", u32(u64{a} * b >> 32), u32 a, u32 b),
      OP("s_mul_hi_i32", i32(i64{a} * b >> 32), i32 a, i32 b),
      OP("s_ctz_i32_b32", a ? std::countr_zero(a) : -1, u32 a),
      OP("s_min_u32", (scc = a < b) ? a : b, u32 a, u32 b),
      OP("s_max_u32", (scc = a >= b) ? a : b, u32 a, u32 b),
      OP("s_min_i32", (scc = a < b) ? a : b, i32 a, i32 b),
      OP("s_max_i32", (scc = a >= b) ? a : b, i32 a, i32 b),
      OP("s_and_b32", tested(scc, a & b), u32 a, u32 b),
      OP("s_and_b64", tested(scc, a & b), u64 a, u64 b),
      OP("s_or_b32", tested(scc, a | b), u32 a, u32 b),
      OP("s_or_b64", tested(scc, a | b), u64 a, u64 b),
      OP("s_xor_b32", tested(scc, a ^ b), u32 a, u32 b),
      OP("s_nor_b32", tested(scc, ~(a | b)), u32 a, u32 b),
      OP("s_not_b32", tested(scc, ~a), u32 a),
      OP("s_and_not1_b32", tested(scc, a & ~b), u32 a, u32 b),
      OP("s_or_not1_b32", tested(scc, a | ~b), u32 a, u32 b),
      OP("s_lshl_b32", tested(scc, a << b % 32), u32 a, u32 b),
      OP("s_lshr_b32", tested(scc, a >> b % 32), u32 a, u32 b),
      OP("s_ashr_i32", tested(scc, a >> b % 32), i32 a, u32 b),
      OP("s_lshl_b64", tested(scc, a << b % 64), u64 a, u32 b),
      OP("s_lshr_b64", tested(scc, a >> b % 64), u64 a, u32 b),
      OP("s_ashr_i64", tested(scc, a >> b % 64), i64 a, u32 b),
      OP("s_bfe_u32", tested(scc, _bzhi_u32(a >> b % 32, b >> 16 & 127)), u32 a, u32 b),
      OP("s_bcnt1_i32_b32", tested(scc, std::popcount(a)), u32 a),
      OP("s_add_f32", a + b, float a, float b),
      OP("s_sub_f32", a - b, float a, float b),
      OP("s_mul_f32", a * b, float a, float b),
      OP("s_fma_f32", std::fma(a, b, c), float a, float b, float c),
      OP("s_rndne_f32", std::nearbyint(a), float a),
      OP("s_cvt_f32_u32", float(a), u32 a),
      OP("s_cvt_u32_f32", to_unsigned(a), float a),
      OP("s_cvt_i32_f32", to_signed(a), float a),
      {"s_cmp_i32", compare<i32>},
      {"s_cmp_u32", compare<u32>},
      {"s_cmp_u64", compare<u64>},
      {"s_cmp_f32", compare<float>},
      {"s_bitcmp0_b32", test_bit<0>},
      {"s_bitcmp1_b32", test_bit<1>},
      {"s_and_saveexec_b32", saving_exec([](u32 a, u32 exec) { return a & exec; })},
      {"s_or_saveexec_b32", saving_exec([](u32 a, u32 exec) { return a | exec; })},
      {"s_and_not1_saveexec_b32", saving_exec([](u32 a, u32 exec) { return a & ~exec; })},
      {"s_branch", branching([](const Wave&) { return true; })},
      {"s_cbranch_scc0", branching([](const Wave& wave) { return !wave.scc; })},
      {"s_cbranch_scc1", branching([](const Wave& wave) { return wave.scc; })},
      {"s_cbranch_vccz", branching([](const Wave& wave) { return wave.scalar[kVcc] == 0; })},
      {"s_cbranch_vccnz", branching([](const Wave& wave) { return wave.scalar[kVcc] != 0; })},
      {"s_cbranch_execz", branching([](const Wave& wave) { return wave.exec() == 0; })},
      {"s_cbranch_execnz", branching([](const Wave& wave) { return wave.exec() != 0; })},
      {"s_barrier", [](Wave& wave, const Instruction&) { wave.state = Wave::State::AtBarrier; }},
      {"s_endpgm", [](Wave& wave, const Instruction&) { wave.state = Wave::State::Ended; }},
      {"s_getpc_b64",
       [](Wave& wave, const Instruction& instruction) {
         wave.write_scalar(instruction.operands[0], wave.image_address + instruction.offset);
       }},
  });
}

}  // namespace fake_gpu
