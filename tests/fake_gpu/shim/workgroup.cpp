#include "shim/workgroup.h"

#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>

#include "runtime/memory.h"

// Saves the registers that a callee must keep and goes on with another stack. swapcontext would make a
// system call each time.
extern "C" void fake_gpu_switch(void** save, void* next);
asm(R"(
  .text
  .hidden fake_gpu_switch
  .globl fake_gpu_switch
fake_gpu_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace fake_gpu {

Place place;
Exchange exchange;

namespace {

constexpr u32 kMostThreads = 1024;
constexpr std::size_t kStackBytes = 64 * 1024 + 320;  // not a power of two, or all would share cache sets

struct Fiber {
  void* top = nullptr;
  const void* stack = nullptr;
  std::size_t stack_bytes = 0;
  Meeting at = Meeting::End;
};

Fiber scheduler, fibers[kMostThreads];
const std::function<void()>* kernel_body;

void arrive([[maybe_unused]] bool from_scheduler) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, from_scheduler ? &scheduler.stack : nullptr,
                                  from_scheduler ? &scheduler.stack_bytes : nullptr);
#endif
}

void leave(Fiber& from, const Fiber& to) {
#ifdef __SANITIZE_ADDRESS__
  void* unused;
  __sanitizer_start_switch_fiber(&unused, to.stack, to.stack_bytes);
#endif
  fake_gpu_switch(&from.top, to.top);
}

[[noreturn]] void serve() {
  arrive(place.thread % 32 == 0);
  while (true) {
    (*kernel_body)();
    meet(Meeting::End);
  }
}

void start(Fiber& fiber) {
  static u8* const stacks = static_cast<u8*>(
      mmap(nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  u8* stack = stacks + (&fiber - fibers) * kStackBytes;
  void** end = reinterpret_cast<void**>(stack + kStackBytes);
  end[-2] = reinterpret_cast<void*>(serve);  // below it are the six registers
  fiber = {end - 8, stack, kStackBytes};
}

// Returns at the wave's next barrier or its end.
Meeting run_wave(u32 first) {
  while (true) {
    place.thread = first;
    leave(scheduler, fibers[first]);
    arrive(false);
    const Meeting meeting = fibers[first].at;
    for (u32 lane = 1; lane < 32; ++lane) {
      if (fibers[first + lane].at != meeting)
        fault("only some lanes of a wave came to a barrier or an exchange");
    }
    if (meeting == Meeting::Together) {
      exchange.together();
    } else if (meeting == Meeting::Exchange) {
      std::memcpy(exchange.taken, exchange.given, sizeof exchange.taken);
    } else {
      return meeting;
    }
  }
}

// Waves go in turn, forwards in one workgroup and backwards in the next, to show up a missing barrier.
void run_workgroup(u32 waves) {
  const bool backwards = ++place.serial % 2;
  for (u32 ended = 0; ended < waves;) {
    for (u32 i = 0; i < waves; ++i) ended += run_wave(32 * (backwards ? waves - 1 - i : i)) == Meeting::End;
    if (ended % waves) fault("only some waves of a workgroup came to a barrier");
  }
}

}  // namespace

void meet(Meeting meeting) {
  Fiber& own = fibers[place.thread++];
  own.at = meeting;
  leave(own, place.thread % 32 ? fibers[place.thread] : scheduler);
  arrive(place.thread % 32 == 0);
}

void run_grid(const Launch& launch, const std::function<void()>& body) {
  kernel_body = &body;
  for (u32 thread = 0; thread < launch.threads; ++thread) {
    if (!fibers[thread].stack) start(fibers[thread]);
  }
  auto& [x, y, z] = place.workgroup;
  for (z = 0; z < launch.grid[2]; ++z) {
    for (y = 0; y < launch.grid[1]; ++y) {
      for (x = 0; x < launch.grid[0]; ++x) run_workgroup(launch.threads / 32);
    }
  }
}

void check_pointers(const char* kernel, const void* arguments, std::size_t bytes) {
  for (std::size_t i = 0; i < bytes / 8; ++i) {
    const u64 word = static_cast<const u64*>(arguments)[i];
    if (word >= u64{5} << 44 && word < u64{8} << 44 && !find_region(word, 0)) {
      fault(std::string(kernel) + " was given memory that is unknown or released");
    }
  }
}

std::map<std::string, Function>& kernels() {
  static auto& all = *new std::map<std::string, Function>;
  return all;
}

Function find_function(const std::vector<u8>&, const std::string& name) { return kernels()[name]; }

}  // namespace fake_gpu
