// Runs a kernel's source with one fiber for each thread. A thread runs until it must meet others.
#pragma once

#include <map>

#include "runtime/arithmetic.h"

namespace fake_gpu {

struct Place {
  u32 thread;
  u32 workgroup[3];
  u64 serial;  // differs for every workgroup that runs
};
extern Place place;

// What the lanes of the running wave pass each other.
struct Exchange {
  Matrices matrices;
  u32 given[32];
  u32 taken[32];
  void (*together)();  // runs once, when all have come
};
extern Exchange exchange;

// At a barrier the workgroup meets, and otherwise the wave. It is a fault if lanes come to different kinds.
enum class Meeting { End, Barrier, Exchange, Together };
void meet(Meeting meeting);

void run_grid(const Launch& launch, const std::function<void()>& body);

// Faults if a word that looks like an address is outside the GPU's memory.
void check_pointers(const char* kernel, const void* arguments, std::size_t bytes);

std::map<std::string, Function>& kernels();

}  // namespace fake_gpu
