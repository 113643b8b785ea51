// A stand-in for libnvidia-ml. Each line of $HALOQ_GPU_ROOT/nvidia-gpus is a GPU: its compute capability,
// and its total and free bytes, which are 0 if it has no memory of its own.
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

namespace {

constexpr int kNotSupported = 3;
using Bytes = unsigned long long;

struct Gpu {
  int capability;
  Bytes total, free;
};

std::vector<Gpu> gpus() {
  const char* root = std::getenv("HALOQ_GPU_ROOT");
  std::ifstream file(std::string(root ? root : "") + "/nvidia-gpus");
  std::vector<Gpu> found;
  for (Gpu gpu; file >> gpu.capability >> gpu.total >> gpu.free;) found.push_back(gpu);
  return found;
}

template <class T>
int give(T* out, T value) {
  *out = value;
  return 0;
}

int say(char* out, unsigned size, const char* text) { return std::snprintf(out, size, "%s", text) < 0; }

}  // namespace

// A handle is the GPU's index and one.
extern "C" {

int nvmlInitWithFlags(unsigned) { return 0; }
const char* nvmlErrorString(int) { return "an error of the stand-in"; }
int nvmlSystemGetDriverVersion(char* out, unsigned size) { return say(out, size, "580.95.05"); }
int nvmlDeviceGetCount_v2(unsigned* count) { return give<unsigned>(count, gpus().size()); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* handle) { return give(handle, index + 1L); }
int nvmlDeviceGetName(long, char* out, unsigned size) { return say(out, size, "NVIDIA Stand-in"); }
int nvmlDeviceGetMinorNumber(long handle, unsigned* minor) { return give<unsigned>(minor, handle - 1); }
int nvmlDeviceGetPowerUsage(long, unsigned* milliwatts) { return give(milliwatts, 312500U); }
int nvmlDeviceGetTemperature(long, int, unsigned* celsius) { return give(celsius, 61U); }
int nvmlDeviceGetUtilizationRates(long, unsigned* percent) { return give(percent, 87U); }

int nvmlDeviceGetUUID(long handle, char* out, unsigned size) {
  return std::snprintf(out, size, "GPU-%02lx112233-4455-6677-8899-aabbccddeeff", handle - 1) < 0;
}

int nvmlDeviceGetCudaComputeCapability(long handle, int* major, int* minor) {
  const int capability = gpus().at(handle - 1).capability;
  return give(major, capability / 10) + give(minor, capability % 10);
}

int nvmlDeviceGetMemoryInfo(long handle, Bytes* memory) {
  const Gpu gpu = gpus().at(handle - 1);
  memory[0] = gpu.total, memory[1] = gpu.free, memory[2] = gpu.total - gpu.free;
  return gpu.total ? 0 : kNotSupported;
}

}  // extern "C"
