#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "formats/types.h"

namespace haloq::cpu {

// Runs numbered tasks on the caller and its helpers. The caller never waits for a helper to arrive, only for
// tasks that have begun, so a helper that has lost its core to another process costs little.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Calls work(task, thread) for every task below `tasks`. A thread mostly gets consecutive tasks.
  template <class Work>
  void for_each(i64 tasks, const Work& work) {
    run(tasks, &work,
        [](const void* erased, i64 task, int thread) { (*static_cast<const Work*>(erased))(task, thread); });
  }

  int threads() const { return static_cast<int>(shares_.size()); }

 private:
  using Call = void (*)(const void* work, i64 task, int thread);
  struct alignas(64) Share {
    std::atomic<i64> next;
    i64 end;
  };

  void run(i64 tasks, const void* work, Call call);
  void drain(int thread);
  void help(int thread);

  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  const void* work_ = nullptr;
  Call call_ = nullptr;
  std::mutex failure_lock_;
  std::exception_ptr failure_;
  alignas(64) std::atomic<u32> round_ = 0;  // odd while helpers may join
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> joined_ = 0;
};

}  // namespace haloq::cpu
