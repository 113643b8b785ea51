// What runs kernels behind the stand-in runtime: their source (shim/) or their machine code (machine/).
#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "formats/types.h"

namespace fake_gpu {

using haloq::i32, haloq::i64, haloq::i8, haloq::u16, haloq::u32, haloq::u64, haloq::u8;

struct Launch {
  std::array<u32, 3> grid;
  u32 threads;
  std::vector<u8> arguments;
  u32 shared_bytes = 0;  // dynamic
};

using Function = std::function<void(const Launch&)>;

// Empty if the code object has no such kernel. The image stays valid while the function is used.
Function find_function(const std::vector<u8>& image, const std::string& name);

// CUDA learns the size of a kernel's parameter from the module. The shim's kernels enter theirs here.
std::map<std::string, std::size_t>& parameter_bytes();

// Ends the process, as a fault of a real GPU does.
[[noreturn]] void fault(const std::string& why);

}  // namespace fake_gpu
