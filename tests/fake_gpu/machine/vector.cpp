// Vector arithmetic. Approximate instructions are modelled as correctly rounded.
#include <algorithm>
#include <cmath>

#include "machine/lanes.h"

namespace fake_gpu {

Lanes<u32> Wave::read(const Operand& from, u32 word) const {
  if (from.kind == 'v') return vector[from.index + word];
  Lanes<u32> words;
  words.fill(read_scalar(from) >> 32 * word);
  return words;
}

void Wave::write(u32 index, const Lanes<u32>& values, u32 bits) {
  const u32 active = exec();
  if ((active & bits) == ~0u) {
    vector[index] = values;
    return;
  }
  for (u32 i = 0; i < 32; ++i) vector[index][i] ^= (vector[index][i] ^ values[i]) & bits & -(active >> i & 1);
}

namespace {

template <class T>
void compare(Wave& wave, const Instruction& instruction) {
  const Lanes<T> a = read_lanes<T>(wave, instruction.operands[1], instruction.row_xmask);
  const Lanes<T> b = read_lanes<T>(wave, instruction.operands[2]);
  Lanes<bool> holds;
  for (u32 i = 0; i < 32; ++i) holds[i] = instruction.relations & relation(a[i], b[i]);
  write_lanes(wave, instruction.operands.data(), holds);
}

// Bits 0 and 1 are NaNs. The rest go from minus infinity to plus infinity.
bool is_of_class(float x, u32 classes) {
  if (std::isnan(x)) return classes >> (std::bit_cast<u32>(x) >> 22 & 1) & 1;
  const int size = std::isinf(x) ? 3 : std::isnormal(x) ? 2 : x != 0;
  return classes >> (std::signbit(x) ? 5 - size : 6 + size) & 1;
}

float least(float a, float b) { return b < a || a != a ? b : a; }
float most(float a, float b) { return b > a || a != a ? b : a; }
float median(float a, float b, float c) {
  return a != a || b != b || c != c ? least(least(a, b), c) : most(least(a, b), least(most(a, b), c));
}
template <class T>
T median(T a, T b, T c) {
  return std::max(std::min(a, b), std::min(std::max(a, b), c));
}
i32 signed_field(u32 x, u32 first, u32 bits) {
  return bits ? i32(i32(x) >> first << (32 - bits)) >> (32 - bits) : 0;
}
u32 reversed(u32 x) {
  u32 out = 0;
  for (u32 i = 0; i < 32; ++i) out |= (x >> i & 1) << (31 - i);
  return out;
}
u32 low24(u32 x) { return x & 0xffffff; }
i32 signed24(u32 x) { return i32(x << 8) >> 8; }
Carried<u32> carried(u64 x) { return {u32(x), bool(x >> 32)}; }

// Source i of an instruction on two 16-bit values, with its halves where op_sel puts them.
Lanes<u32> read_packed(const Wave& wave, const Instruction& instruction, u32 i, bool floats) {
  const Operand& from = instruction.operands[1 + i];
  Lanes<u32> words = wave.read(from);
  if (floats && from.kind == 'c') words.fill(from.half_value);
  const u32 low = 16 * (instruction.op_sel >> i & 1), high = 16 * (instruction.op_sel_hi >> i & 1);
  const u32 flip = (instruction.neg_lo >> i & 1) << 15 | (instruction.neg_hi >> i & 1) << 31;
  for (u32& word : words) word = ((word >> low & 0xffff) | word >> high << 16) ^ flip;
  return words;
}

template <class Function>
Handler on_packed_halves(Function) {
  return [](Wave& wave, const Instruction& instruction) {
    Lanes<u32> words[3];
    for (u32 i = 0; i < 3; ++i) words[i] = read_packed(wave, instruction, i, true);
    for (u32 part = 0; part < 32; part += 4) {
      const auto place = [&](u32 i) { return reinterpret_cast<__m128i*>(&words[i][part]); };
      const auto source = [&](u32 i) { return _mm256_cvtph_ps(_mm_loadu_si128(place(i))); };
      const __m256 result = Function{}(source(0), source(1), source(2));
      _mm_storeu_si128(place(0), _mm256_cvtps_ph(result, _MM_FROUND_TO_NEAREST_INT));
    }
    wave.write(instruction.operands[0].index, words[0]);
  };
}

template <class Function>
Handler on_packed_shorts(Function) {
  return [](Wave& wave, const Instruction& instruction) {
    Lanes<u32> a = read_packed(wave, instruction, 0, false);
    const Lanes<u32> b = read_packed(wave, instruction, 1, false);
    for (u32 i = 0; i < 32; ++i)
      a[i] = u16(Function{}(a[i], b[i])) | u32(Function{}(a[i] >> 16, b[i] >> 16)) << 16;
    wave.write(instruction.operands[0].index, a);
  };
}

// op_sel_hi says which sources are F16, and op_sel which half of each.
template <class Result, bool high = false>
void mixed_fma(Wave& wave, const Instruction& instruction) {
  Lanes<float> sources[3];
  for (u32 i = 0; i < 3; ++i) {
    Operand from = instruction.operands[1 + i];
    from.high = (instruction.op_sel & instruction.op_sel_hi) >> i & 1;
    sources[i] = instruction.op_sel_hi >> i & 1 ? std::bit_cast<Lanes<float>>(read_lanes<Half>(wave, from))
                                                : read_lanes<float>(wave, from);
  }
  Lanes<Result> results;
  for (u32 i = 0; i < 32; ++i) results[i] = {std::fma(sources[0][i], sources[1][i], sources[2][i])};
  Operand to = instruction.operands[0];
  to.high = high;
  write_lanes(wave, &to, results);
}

void read_first_lane(Wave& wave, const Instruction& instruction) {
  wave.write_scalar(instruction.operands[0],
                    wave.read(instruction.operands[1])[std::countr_zero(wave.exec()) % 32]);
}

// A lane whose source is inactive keeps its value.
void permute_across_rows(Wave& wave, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  const u64 selectors = u32(wave.read_scalar(operands[2])) | wave.read_scalar(operands[3]) << 32;
  const Lanes<u32> from = wave.read(operands[1]);
  Lanes<u32> to = wave.read(operands[0]);
  for (u32 i = 0; i < 32; ++i) {
    const u32 source = (~i & 16) | (selectors >> i % 16 * 4 & 15);
    if (wave.exec() >> source & 1) to[i] = from[source];
  }
  wave.write(operands[0].index, to);
}

void wmma(Wave& wave, const Instruction& instruction) {
  if (wave.exec() != ~0u) fault("a WMMA ran with some lanes switched off");
  const auto& operands = instruction.operands;
  Matrices matrices;
  for (u32 word = 0; word < 8; ++word) {
    const Lanes<u32> a = wave.read(operands[1], word), b = wave.read(operands[2], word);
    const Lanes<u32> sums = wave.read(operands[3], operands[3].kind == 'v' ? word : 0);
    for (u32 i = 0; i < 32; ++i) {
      matrices.a[i][word] = a[i];
      matrices.b[i][word] = b[i];
      matrices.sums[i][word] = std::bit_cast<float>(sums[i]);
    }
  }
  matrices.multiply();
  for (u32 word = 0; word < 8; ++word) {
    for (u32 i = 0; i < 32; ++i)
      wave.vector[operands[0].index + word][i] = std::bit_cast<u32>(matrices.sums[i][word]);
  }
}

}  // namespace

void add_vector_handlers(Handlers& handlers) {
#define OP(name, result, ...) {name, in_each_lane([](__VA_ARGS__) { return result; })}
  handlers.insert({
      OP("v_mov_b32", a, u32 a),
      OP("v_cndmask_b32", second.value ? b : a, u32 a, u32 b, Bit second),
      OP("v_add_nc_u32", a + b, u32 a, u32 b),
      OP("v_sub_nc_u32", a - b, u32 a, u32 b),
      OP("v_subrev_nc_u32", b - a, u32 a, u32 b),
      OP("v_add3_u32", a + b + c, u32 a, u32 b, u32 c),
      OP("v_add_co_u32", carried(u64{a} + b), u32 a, u32 b),
      OP("v_sub_co_u32", carried(u64{a} - b), u32 a, u32 b),
      OP("v_add_co_ci_u32", carried(u64{a} + b + c.value), u32 a, u32 b, Bit c),
      OP("v_sub_co_ci_u32", carried(u64{a} - b - c.value), u32 a, u32 b, Bit c),
      OP("v_mul_lo_u32", a * b, u32 a, u32 b),
      OP("v_mul_hi_u32", u32(u64{a} * b >> 32), u32 a, u32 b),
      OP("v_mul_u32_u24", low24(a) * low24(b), u32 a, u32 b),
      OP("v_mul_i32_i24", u32(signed24(a)) * signed24(b), u32 a, u32 b),
      OP("v_mad_u32_u24", low24(a) * low24(b) + c, u32 a, u32 b, u32 c),
      OP("v_mad_u64_u32", (Carried<u64>{u64{a} * b + c, u64{a} * b + c < c}), u32 a, u32 b, u64 c),
      OP("v_min_u32", std::min(a, b), u32 a, u32 b),
      OP("v_min3_u32", std::min(std::min(a, b), c), u32 a, u32 b, u32 c),
      OP("v_max_u32", std::max(a, b), u32 a, u32 b),
      OP("v_min_i32", std::min(a, b), i32 a, i32 b),
      OP("v_max_i32", std::max(a, b), i32 a, i32 b),
      OP("v_med3_u32", median(a, b, c), u32 a, u32 b, u32 c),
      OP("v_bfrev_b32", reversed(a), u32 a),
      OP("v_not_b32", ~a, u32 a),
      OP("v_and_b32", a & b, u32 a, u32 b),
      OP("v_or_b32", a | b, u32 a, u32 b),
      OP("v_xor_b32", a ^ b, u32 a, u32 b),
      OP("v_or3_b32", a | b | c, u32 a, u32 b, u32 c),
      OP("v_xad_u32", (a ^ b) + c, u32 a, u32 b, u32 c),
      OP("v_and_or_b32", (a & b) | c, u32 a, u32 b, u32 c),
      OP("v_bfi_b32", (a & b) | (~a & c), u32 a, u32 b, u32 c),
      OP("v_lshlrev_b32", b << a % 32, u32 a, u32 b),
      OP("v_lshrrev_b32", b >> a % 32, u32 a, u32 b),
      OP("v_ashrrev_i32", b >> a % 32, u32 a, i32 b),
      OP("v_lshlrev_b64", b << a % 64, u32 a, u64 b),
      OP("v_lshl_add_u32", (a << b % 32) + c, u32 a, u32 b, u32 c),
      OP("v_lshl_or_b32", a << b % 32 | c, u32 a, u32 b, u32 c),
      OP("v_add_lshl_u32", (a + b) << c % 32, u32 a, u32 b, u32 c),
      OP("v_bfe_u32", a >> b % 32 & ((1u << c % 32) - 1), u32 a, u32 b, u32 c),
      OP("v_bfe_i32", signed_field(a, b % 32, c % 32), u32 a, u32 b, u32 c),
      OP("v_bcnt_u32_b32", std::popcount(a) + b, u32 a, u32 b),
      OP("v_perm_b32", permute_bytes(a, b, c), u32 a, u32 b, u32 c),

      OP("v_mov_b16", a, u16 a),
      OP("v_cndmask_b16", second.value ? b : a, u16 a, u16 b, Bit second),
      OP("v_mul_lo_u16", u16(u32{a} * b), u16 a, u16 b),
      OP("v_sub_nc_u16", u16(a - b), u16 a, u16 b),
      OP("v_and_b16", u16(a & b), u16 a, u16 b),
      OP("v_or_b16", u16(a | b), u16 a, u16 b),
      OP("v_lshlrev_b16", u16(b << a % 16), u16 a, u16 b),
      OP("v_lshrrev_b16", u16(b >> a % 16), u16 a, u16 b),

      OP("v_add_f32", a + b, float a, float b),
      OP("v_sub_f32", a - b, float a, float b),
      OP("v_subrev_f32", b - a, float a, float b),
      OP("v_mul_f32", a * b, float a, float b),
      OP("v_fma_f32", std::fma(a, b, c), float a, float b, float c),
      OP("v_min_f32", least(a, b), float a, float b),
      OP("v_max_f32", most(a, b), float a, float b),
      OP("v_max3_f32", most(most(a, b), c), float a, float b, float c),
      OP("v_maxmin_f32", least(most(a, b), c), float a, float b, float c),
      OP("v_minmax_f32", most(least(a, b), c), float a, float b, float c),
      OP("v_med3_f32", median(a, b, c), float a, float b, float c),
      OP("v_rndne_f32", std::nearbyint(a), float a),
      OP("v_ldexp_f32", std::ldexp(a, b), float a, i32 b),
      OP("v_exp_f32", std::exp2(a), float a),
      OP("v_log_f32", std::log2(a), float a),
      OP("v_sqrt_f32", std::sqrt(a), float a),
      OP("v_rcp_f32", 1 / a, float a),
      OP("v_rcp_iflag_f32", 1 / a, float a),
      // The compiler's division is these three around Newton steps. Only its correctly rounded end is
      // modelled.
      OP("v_div_scale_f32", (Carried<float>{a, false}), float a),
      OP("v_div_fmas_f32", std::fma(a, b, c), float a, float b, float c),
      OP("v_div_fixup_f32", c / b, float, float b, float c),

      OP("v_cvt_f16_f32", Half{a}, float a),
      OP("v_cvt_f32_f16", a.value, Half a),
      OP("v_cvt_f32_i32", float(a), i32 a),
      OP("v_cvt_f32_u32", float(a), u32 a),
      OP("v_cvt_f32_ubyte0", float(a & 255), u32 a),
      OP("v_cvt_i32_f32", to_signed(a), float a),
      OP("v_cvt_u32_f32", to_unsigned(a), float a),

      OP("v_cmp_class_f32", is_of_class(a, b), float a, u32 b),
      {"v_cmp_f32", compare<float>},
      {"v_cmp_i32", compare<i32>},
      {"v_cmp_u16", compare<u16>},
      {"v_cmp_u32", compare<u32>},
      {"v_cmp_i64", compare<i64>},
      {"v_cmp_u64", compare<u64>},

      {"v_pk_add_f16", on_packed_halves([](__m256 a, __m256 b, __m256) { return a + b; })},
      {"v_pk_mul_f16", on_packed_halves([](__m256 a, __m256 b, __m256) { return a * b; })},
      {"v_pk_fma_f16",
       on_packed_halves([](__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); })},
      {"v_pk_lshlrev_b16", on_packed_shorts([](u16 a, u16 b) { return b << a % 16; })},
      {"v_pk_lshrrev_b16", on_packed_shorts([](u16 a, u16 b) { return b >> a % 16; })},
      {"v_fma_mix_f32", mixed_fma<float>},
      {"v_fma_mixlo_f16", mixed_fma<Half>},
      {"v_fma_mixhi_f16", mixed_fma<Half, true>},
      {"v_readfirstlane_b32", read_first_lane},
      {"v_permlanex16_b32", permute_across_rows},
      {"v_wmma_f32_16x16x16_f16", wmma},
  });
}

}  // namespace fake_gpu
