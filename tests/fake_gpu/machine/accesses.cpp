// Loads and stores. Every access is checked against the memory that the GPU may touch.
#include <algorithm>
#include <sstream>

#include "machine/counts.h"
#include "machine/lanes.h"
#include "runtime/memory.h"

namespace fake_gpu {
namespace {

enum class Space { Global, Shared };

// Where in its registers a value lies: in whole ones, or in the low or high half of one.
enum class Part { Whole, Low, High };

template <class Visit>
void for_active_lanes(const Wave& wave, Visit visit) {
  for (u32 left = wave.exec(); left; left &= left - 1) visit(std::countr_zero(left));
}

const Region& region_of(u64 address, u64 bytes, bool writes) {
  const Region* region = find_region(address, bytes);
  if (region && !(writes && region->kind == Kind::Constant)) return *region;
  std::ostringstream why;
  why << "a kernel " << (writes ? "wrote " : "read ") << bytes << " bytes at 0x" << std::hex << address
      << ", which is unknown or released";
  fault(why.str());
}

void count_lines(u64 address, u64 bytes, bool writes) {
  auto& lines = writes ? counter->lines_written : counter->lines_read;
  for (u64 line = address / kLineBytes; line <= (address + bytes - 1) / kLineBytes; ++line) {
    if (lines.insert(line).second)
      (writes ? counter->counts.written_bytes : counter->counts.read_bytes) += kLineBytes;
  }
}

void count_access(const Wave& wave, const Lanes<u64>& addresses, u64 bytes, bool writes, Kind kind) {
  std::vector<u64> distinct;
  for_active_lanes(wave, [&](u32 lane) { distinct.push_back(addresses[lane]); });
  std::ranges::sort(distinct);
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  u64 lines = 0, last_line = 0;
  for (const u64 address : distinct) {
    const u64 first = std::max(address / kLineBytes, last_line + 1);
    last_line = (address + bytes - 1) / kLineBytes;
    lines += last_line + 1 - first;
    if (first <= last_line) count_lines(address, bytes, writes);
  }
  if (writes || kind != Kind::Registered) return;
  counter->counts.weight_bytes += distinct.size() * bytes;
  counter->counts.weight_loads += 1;
  counter->counts.weight_lines += lines;
}

// A global address is a pair of vector registers, or one that is added to a scalar pair.
template <Space space>
Lanes<u64> locate(const Wave& wave, const Instruction& instruction, u64 bytes, bool writes) {
  const Operand &lanes = instruction.operands[writes ? 0 : 1], &base = instruction.operands[2];
  Lanes<u64> addresses;
  if constexpr (space == Space::Shared) {
    for_active_lanes(wave, [&](u32 lane) {
      const u32 place = wave.vector[lanes.index][lane] + instruction.offset;
      if (place + bytes > wave.shared->size() || place % std::bit_ceil(bytes))
        fault("a bad address in shared memory");
      addresses[lane] = reinterpret_cast<u64>(wave.shared->data() + place);
    });
    return addresses;
  }
  Region region;
  for_active_lanes(wave, [&](u32 lane) {
    const u64 rest =
        base.kind == 's' ? wave.read_scalar(base) : u64{wave.vector[lanes.index + 1][lane]} << 32;
    addresses[lane] = rest + wave.vector[lanes.index][lane] + instruction.offset;
    if (!region.holds(addresses[lane], bytes)) region = region_of(addresses[lane], bytes, writes);
  });
  if (counter && wave.exec()) count_access(wave, addresses, bytes, writes, region.kind);
  return addresses;
}

template <Space space, class T, u32 count = 1, Part part = Part::Whole>
void load(Wave& wave, const Instruction& instruction) {
  const Lanes<u64> addresses = locate<space>(wave, instruction, sizeof(T) * count, false);
  Lanes<u32>* to = wave.vector + instruction.operands[0].index;
  for_active_lanes(wave, [&](u32 lane) {
    T values[count];
    std::memcpy(values, reinterpret_cast<void*>(addresses[lane]), sizeof values);
    for (u32 i = 0; i < count; ++i) {
      u32& word = to[i][lane];
      if (part == Part::Whole) word = values[i];
      if (part == Part::Low) word = (word & 0xffff0000) | u16(values[i]);
      if (part == Part::High) word = (word & 0xffff) | u32(values[i]) << 16;
    }
  });
}

template <Space space, class T, u32 count = 1, Part part = Part::Whole>
void store(Wave& wave, const Instruction& instruction) {
  const Lanes<u64> addresses = locate<space>(wave, instruction, sizeof(T) * count, true);
  const Lanes<u32>* from = wave.vector + instruction.operands[1].index;
  for_active_lanes(wave, [&](u32 lane) {
    T values[count];
    for (u32 i = 0; i < count; ++i) values[i] = from[i][lane] >> (part == Part::High ? 16 : 0);
    std::memcpy(reinterpret_cast<void*>(addresses[lane]), values, sizeof values);
  });
}

void add_in_shared(Wave& wave, const Instruction& instruction) {
  const Lanes<u64> addresses = locate<Space::Shared>(wave, instruction, 4, true);
  const Lanes<u32> values = wave.read(instruction.operands[1]);
  for_active_lanes(wave, [&](u32 lane) { *reinterpret_cast<u32*>(addresses[lane]) += values[lane]; });
}

void load_scalars(Wave& wave, const Instruction& instruction) {
  const auto& [to, base, offset, unused, also_unused] = instruction.operands;
  const u64 address = (wave.read_scalar(base) + wave.read_scalar(offset) + instruction.offset) & ~u64{3};
  const u64 bytes = 4 * to.registers;
  if (region_of(address, bytes, false).kind != Kind::Constant && counter) count_lines(address, bytes, false);
  std::memcpy(wave.scalar + to.index, reinterpret_cast<void*>(address), bytes);
}

template <Space space>
void add_space(Handlers& handlers, const std::string& prefix) {
  const Handlers all = {
      {"load_u8", load<space, u8>},        {"load_i8", load<space, i8>},
      {"load_u16", load<space, u16>},      {"load_b32", load<space, u32>},
      {"load_b64", load<space, u32, 2>},   {"load_b96", load<space, u32, 3>},
      {"load_b128", load<space, u32, 4>},  {"store_b8", store<space, u8>},
      {"store_b16", store<space, u16>},    {"store_b32", store<space, u32>},
      {"store_b64", store<space, u32, 2>}, {"store_b128", store<space, u32, 4>},
  };
  for (const auto& [name, handler] : all) handlers[prefix + name] = handler;
}

}  // namespace

void add_memory_handlers(Handlers& handlers) {
  add_space<Space::Global>(handlers, "global_");
  add_space<Space::Shared>(handlers, "ds_");
  handlers.insert({
      {"global_load_d16_u8", load<Space::Global, u8, 1, Part::Low>},
      {"global_load_d16_i8", load<Space::Global, i8, 1, Part::Low>},
      {"global_load_d16_b16", load<Space::Global, u16, 1, Part::Low>},
      {"global_load_d16_hi_u8", load<Space::Global, u8, 1, Part::High>},
      {"global_load_d16_hi_i8", load<Space::Global, i8, 1, Part::High>},
      {"global_load_d16_hi_b16", load<Space::Global, u16, 1, Part::High>},
      {"global_store_d16_hi_b8", store<Space::Global, u8, 1, Part::High>},
      {"global_store_d16_hi_b16", store<Space::Global, u16, 1, Part::High>},
      {"ds_store_b16_d16_hi", store<Space::Shared, u16, 1, Part::High>},
      {"ds_add_u32", add_in_shared},
      {"s_load", load_scalars},
  });
}

}  // namespace fake_gpu
