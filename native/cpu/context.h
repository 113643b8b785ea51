// What a kernel runs with. The kernels are compiled once for each instruction set, into a namespace of its
// name.
#pragma once

#include <stdexcept>

#include "backend.h"
#include "cpu/thread_pool.h"

namespace haloq::cpu {

constexpr i64 kSharedScratchBytes = 12 << 20;
constexpr i64 kThreadScratchBytes = 2 << 20;

// Hands out pieces of a fixed block. It is passed by value, so leaving a scope gives its pieces back.
class Scratch {
 public:
  Scratch(u8* data, i64 bytes) : data_(data), bytes_(bytes) {}

  template <class T>
  T* take(i64 count) {
    const i64 bytes = (count * i64{sizeof(T)} + 63) & ~63;
    if (bytes > bytes_) throw std::length_error("a row of this model is too wide for the CPU workspace");
    bytes_ -= bytes;
    data_ += bytes;
    return static_cast<T*>(static_cast<void*>(data_ - bytes));
  }

  // How many items fit if they are taken as a few separate pieces. At least one, so that `take` can refuse.
  i64 room_for(i64 item_bytes) const {
    const i64 items = (bytes_ - 4096) / item_bytes;
    return items > 1 ? items : 1;
  }

 private:
  u8* data_;
  i64 bytes_;
};

struct Context {
  ThreadPool& pool;
  u8* workspace;
  bool exact;

  Scratch shared() const { return {workspace, kSharedScratchBytes}; }
  Scratch own(int thread) const {
    return {workspace + kSharedScratchBytes + thread * kThreadScratchBytes, kThreadScratchBytes};
  }

  // Calls work(task, scratch) in parallel.
  template <class Work>
  void for_tasks(i64 tasks, const Work& work) const {
    pool.for_each(tasks, [&](i64 task, int thread) { work(task, own(thread)); });
  }

  // Calls work(row) in parallel, in tasks that are worth another thread's while.
  template <class Work>
  void for_rows(i64 rows, i64 values_in_row, const Work& work) const {
    const i64 step = 16384 / (values_in_row + 1) + 1;
    pool.for_each((rows + step - 1) / step, [&](i64 task, int) {
      for (i64 row = task * step; row < rows && row < (task + 1) * step; ++row) work(row);
    });
  }
};

struct Kernels {
  const char* instruction_set;
  void (*launch)(const Operation&, const Context&);
};

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512vnni {
extern const Kernels kKernels;
}

}  // namespace haloq::cpu
