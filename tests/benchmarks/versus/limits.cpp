// Measures what this machine can do at best, and prints it as JSON. Usage: limits THREADS FILE
#include <fcntl.h>
#include <immintrin.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

namespace {

#ifdef __AVX512BW__
constexpr long kVectorBytes = 64;
#else
constexpr long kVectorBytes = 32;
#endif
typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef int Ints __attribute__((vector_size(kVectorBytes)));

constexpr int kChains = 12;  // enough to hide any latency
constexpr long kRounds = 20'000'000;
constexpr long kMemoryBytes = 1L << 30;
constexpr long kReadBytes = 1 << 20;

// The best of five tries. work(thread) returns how much it has done.
template <class Work>
double rate(int threads, const Work& work) {
  double best = 0;
  for (int attempt = 0; attempt < 5; ++attempt) {
    std::vector<double> done(threads);
    std::vector<std::thread> running;
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < threads; ++i) running.emplace_back([&, i] { done[i] = work(i); });
    for (std::thread& thread : running) thread.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, std::accumulate(done.begin(), done.end(), 0.0) / seconds.count());
  }
  return best;
}

template <class Vector, class Step>
double repeat(const Step& step) {
  Vector sums[kChains] = {}, factor = Vector{} + 1;
  for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vector& sum : sums) step(sum, factor);
  }
  return kRounds * kChains;
}

void multiply_bytes(Ints& sum, Ints factor) {
#ifdef __AVX512VNNI__
  asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(factor));
#else
  Ints pairs;
  asm volatile("vpmaddubsw %2, %2, %1; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(pairs)
               : "v"(factor));
#endif
}

void multiply_floats(Floats& sum, Floats factor) {
  asm volatile("vfmadd231ps %1, %1, %0" : "+v"(sum) : "v"(factor));
}

// Several streams at once keep more misses in flight than one does.
template <int kStreams, int kLocality>
double read_memory(const char* from, long bytes) {
  const long each = bytes / kStreams / 4096 * 4096 - 4096 - 64 * 11;
  Ints sum = {};
  for (long at = 0; at < each; at += 64) {
    for (int stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(from + stream * each + at + 2048, 0, kLocality);
      sum ^= *reinterpret_cast<const Ints*>(from + stream * each + at);
    }
  }
  asm volatile("" : : "v"(sum));
  return kStreams * each;
}

double read_disk(int file, char* buffer) {
  std::mt19937 random{std::random_device{}()};
  const long places = std::max(lseek(file, 0, SEEK_END) / kReadBytes, 1L);
  double bytes = 0;
  for (int i = 0; i < 128; ++i)
    bytes += std::max(pread(file, buffer, kReadBytes, random() % places * kReadBytes), 0L);
  return bytes;
}

}  // namespace

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]), file = open(arguments[2], O_RDONLY | O_DIRECT);
  char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, kMemoryBytes));
  madvise(memory, kMemoryBytes, MADV_HUGEPAGE);
  std::memset(memory, 1, kMemoryBytes);
  const long share = kMemoryBytes / threads / 4096 * 4096;
  const auto memory_rate = [&](auto read) {
    return rate(threads, [&](int i) { return read(memory + i * share, share); });
  };
  const auto disk_rate = [&](int readers) {
    return rate(readers, [&](int i) { return read_disk(file, memory + i * kReadBytes); });
  };
  std::printf("{\"integer\": %.4g, \"float\": %.4g, \"memory\": %.4g, \"disk\": %.4g}\n",
              kVectorBytes * rate(threads, [](int) { return repeat<Ints>(multiply_bytes); }),
              kVectorBytes / 4 * rate(threads, [](int) { return repeat<Floats>(multiply_floats); }),
              std::max({memory_rate(read_memory<1, 0>), memory_rate(read_memory<1, 2>),
                        memory_rate(read_memory<2, 3>), memory_rate(read_memory<4, 0>),
                        memory_rate(read_memory<4, 2>), memory_rate(read_memory<8, 3>)}),
              std::max(disk_rate(4), disk_rate(16)));
}
