// Faults on demand, which docs/internals/gpu-testing.md lists.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

namespace fake_gpu {

// FAKE_GPU_FAULT names a fault that always strikes. A fault named in the file FAKE_GPU_FAULT_FILE strikes
// once, and removes the file.
inline bool injected(const std::string& fault) {
  const char *always = std::getenv("FAKE_GPU_FAULT"), *path = std::getenv("FAKE_GPU_FAULT_FILE");
  std::string once;
  if (path) std::ifstream(path) >> once;
  return (always && always == fault) || (once == fault && std::remove(path) == 0);
}

}  // namespace fake_gpu
