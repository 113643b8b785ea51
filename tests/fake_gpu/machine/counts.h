// What a launch costs. With FAKE_GPU_COUNTS set, each appends one line of JSON to that file.
#pragma once

#include <unordered_set>
#include <vector>

#include "runtime/engine.h"

namespace fake_gpu {

constexpr u64 kLineBytes = 128;

struct Counts {
  u64 instructions = 0;
  u64 cycles = 0;
  u64 wmmas = 0;
  // Distinct cache lines that the launch reads, and that it writes: what must come from or go to memory.
  u64 read_bytes = 0;
  u64 written_bytes = 0;
  // Reads of registered memory, where weights lie. Lanes of one instruction that ask for the same bytes or
  // the same line count once.
  u64 weight_bytes = 0;
  u64 weight_loads = 0;
  u64 weight_lines = 0;
};

struct Counter {
  Counts counts;
  std::unordered_set<u64> lines_read, lines_written;
  std::vector<bool> has_run;  // for each instruction
  u64 code_bytes = 0;         // of those that have: what the instruction cache must hold
};

// Null unless a launch is being counted.
extern Counter* counter;

}  // namespace fake_gpu
