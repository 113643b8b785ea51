#include "cpu/cpu_backend.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

namespace haloq::cpu {
namespace {

constexpr i64 kHugePageBytes = 2 << 20;

// Goes back to the system when freed, which the heap does not promise.
struct MappedBuffer final : Buffer {
  explicit MappedBuffer(i64 bytes) : length(bytes > 0 ? bytes : 1) {
    void* mapped = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    madvise(mapped, length, MADV_HUGEPAGE);
    data = host = static_cast<u8*>(mapped);
  }
  ~MappedBuffer() override { munmap(data, length); }
  size_t length;
};

struct HeapBuffer final : Buffer {
  explicit HeapBuffer(i64 bytes) {
    void* block = nullptr;
    if (posix_memalign(&block, 256, bytes > 0 ? bytes : 1) != 0) throw std::bad_alloc();
    data = host = static_cast<u8*>(block);
  }
  ~HeapBuffer() override { std::free(data); }
};

const Kernels& kernels_named(const std::string& instruction_set) {
  for (const Kernels* kernels : usable_kernels()) {
    if (instruction_set.empty() || instruction_set == kernels->instruction_set) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + instruction_set);
}

int at_least_one(int threads) {
  if (threads < 1) throw std::invalid_argument("a CPU back end needs at least one thread");
  return threads;
}

}  // namespace

#ifdef __x86_64__
extern const bool kHoldsStreamedLines = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
extern const bool kHoldsStreamedLines = false;
#endif

const std::vector<const Kernels*>& usable_kernels() {
  static const std::vector<const Kernels*> usable = [] {
    std::vector<const Kernels*> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw")) {
      if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vbmi") &&
          __builtin_cpu_supports("avx512bitalg")) {
        found.push_back(&avx512vnni::kKernels);
      }
      found.push_back(&avx512::kKernels);
    }
    // Every CPU with these two has F16C too.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2::kKernels);
#endif
    found.push_back(&portable::kKernels);
    return found;
  }();
  return usable;
}

CpuBackend::CpuBackend(int threads, bool exact, const std::string& instruction_set)
    : kernels_(kernels_named(instruction_set)),
      pool_(at_least_one(threads)),
      workspace_(std::make_shared<MappedBuffer>(workspace_bytes(threads))),
      context_{pool_, workspace_->data, exact} {}

std::shared_ptr<Buffer> CpuBackend::allocate(i64 bytes) {
  if (bytes < kHugePageBytes) return std::make_shared<HeapBuffer>(bytes);
  return allocate_arena(bytes);
}

std::shared_ptr<Buffer> CpuBackend::allocate_arena(i64 bytes) {
  return std::make_shared<MappedBuffer>(bytes);
}

void CpuBackend::upload(u8* to, const void* from, i64 bytes) {
  refuse_if_recording(bool(recording_));
  std::memcpy(to, from, bytes);
}

void CpuBackend::download(void* to, const u8* from, i64 bytes) {
  refuse_if_recording(bool(recording_));
  std::memcpy(to, from, bytes);
}

struct CpuBackend::Recording final : Graph {
  i64 launches() const override { return std::ssize(operations); }

  // An operation's lists lie in its caller's memory, so they are copied.
  void note(Operation operation) {
    std::visit(
        [this](auto& op) {
          if constexpr (requires { *op.spans, op.count; }) keep(op.spans, op.count);
          if constexpr (requires { *op.groups, op.group_count; }) keep(op.groups, op.group_count);
        },
        operation);
    operations.push_back(operation);
  }

  template <class T>
  void keep(const T*& list, i64 count) {
    const auto copy = std::make_shared<std::vector<T>>(list, list + count);
    list = copy->data();
    lists.push_back(copy);
  }

  std::vector<Operation> operations;
  std::vector<std::shared_ptr<void>> lists;
};

void CpuBackend::launch(const Operation& operation) {
  recording_ ? recording_->note(operation) : kernels_.launch(operation, context_);
}

void CpuBackend::start_recording() {
  refuse_if_recording(bool(recording_));
  recording_ = std::make_shared<Recording>();
}

std::shared_ptr<Graph> CpuBackend::stop_recording() {
  if (!recording_) throw std::logic_error("nothing is being recorded");
  return std::exchange(recording_, nullptr);
}

void CpuBackend::replay(Graph& graph) {
  refuse_if_recording(bool(recording_));
  const auto* recording = dynamic_cast<Recording*>(&graph);
  if (!recording) throw std::invalid_argument("the graph is another back end's");
  for (const Operation& operation : recording->operations) kernels_.launch(operation, context_);
}

}  // namespace haloq::cpu
