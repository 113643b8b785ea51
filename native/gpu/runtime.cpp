#include "gpu/runtime.h"

#include <dlfcn.h>

#include <cstdio>

#define REQUIRE(call, ...) require(call(__VA_ARGS__), call.name)
#define DECLARE(name, ...) CallOf<int(__VA_ARGS__)>::type name;
#define BIND(name, ...) bind(name, #name);

namespace haloq::gpu {
namespace {

constexpr int kLeastComputeCapability = 80;

class LoadedRuntime : public Runtime {
 protected:
  LoadedRuntime(const std::string& library, const std::string& title)
      : handle_(dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL)), library_(library), title_(title) {
    if (!handle_) throw GpuError("the " + title + " did not load: " + dlerror());
  }

  void* symbol(const char* name) const {
    if (void* found = dlsym(handle_, name)) return found;
    throw GpuError(library_ + " is too old, or is not a " + title_ + ": it has no " + name);
  }

  template <class... Parameters>
  void bind(Call<Parameters...>& call, const char* name) {
    call = {reinterpret_cast<int (*)(Parameters...)>(symbol(name)), name};
  }

  void require(int error, const char* call) const {
    if (error) throw GpuError(std::string("the GPU failed in ") + call + ": " + describe(error));
  }

  int attribute(int which) const {
    int value = 0;
    REQUIRE(get_attribute, &value, which, device_);
    return value;
  }

  int device_ = 0;

 private:
  void* const handle_;
  const std::string library_, title_;
};

class Hip final : public LoadedRuntime {
 public:
  Hip(const std::string& library, const std::string& pci_address) : LoadedRuntime(library, "HIP runtime") {
#define BIND_HIP(name, hip, cuda, ...) bind(name, #hip);
    HALOQ_COMMON_CALLS(BIND_HIP)
    HALOQ_HIP_CALLS(BIND)
    error_text_ = reinterpret_cast<decltype(error_text_)>(symbol("hipGetErrorString"));
    REQUIRE(init, 0);
    REQUIRE(hipDeviceGetByPCIBusId, &device_, pci_address.c_str());
    register_flags |= kRegisterCoarseGrained;
    compute_units = attribute(kHipComputeUnits);
    shared_bytes_limit = attribute(kHipSharedBytes);
  }

  std::string describe(int error) const override { return error_text_(error); }
  int make_current() const override { return hipSetDevice(device_); }

  void* load_module(const std::string& image) const override {
    void* module = nullptr;
    REQUIRE(hipModuleLoadData, &module, image.data());
    return module;
  }

  int allow_shared_memory(void*) const override { return 0; }

  int launch(void* function, Grid grid, unsigned threads, unsigned shared_bytes, Overlap, void* stream,
             const void* arguments, std::size_t bytes) const override {
    void* extra[] = {reinterpret_cast<void*>(kLaunchBuffer), const_cast<void*>(arguments),
                     reinterpret_cast<void*>(kLaunchBufferSize), &bytes, reinterpret_cast<void*>(kLaunchEnd)};
    return launch_kernel(function, grid.x, grid.y, grid.z, threads, 1, 1, shared_bytes, stream, nullptr,
                         extra);
  }

  int copy(void* to, const void* from, std::size_t bytes, int direction, void* stream) const override {
    return hipMemcpyAsync(to, from, bytes, direction, stream);
  }

 private:
  HALOQ_HIP_CALLS(DECLARE)
  const char* (*error_text_)(int error);
};

class Cuda final : public LoadedRuntime {
 public:
  Cuda(const std::string& library, const std::string& uuid) : LoadedRuntime(library, "CUDA driver") {
#define BIND_CUDA(name, hip, cuda, ...) bind(name, #cuda);
    HALOQ_COMMON_CALLS(BIND_CUDA)
    HALOQ_CUDA_CALLS(BIND)
    REQUIRE(init, 0);
    device_ = find_device(uuid);
    vendor = Vendor::Nvidia;
    compute_units = attribute(kCudaComputeUnits);
    compute_capability = 10 * attribute(kCudaMajor) + attribute(kCudaMinor);
    shared_bytes_limit = attribute(kCudaSharedBytes);
    if (compute_capability < kLeastComputeCapability)
      throw GpuError("the GPU's compute capability is below 8.0");
    REQUIRE(cuDevicePrimaryCtxRetain, &context_, device_);  // until the process ends, like its modules
  }

  std::string describe(int error) const override {
    const char* text = nullptr;
    cuGetErrorString(error, &text);
    return std::string(text ? text : "unknown error") + " (" + std::to_string(error) + ")";
  }

  int make_current() const override { return cuCtxSetCurrent(context_); }

  void* load_module(const std::string& image) const override {
    std::string log(8192, '\0');
    int options[] = {kJitErrorLog, kJitErrorLogBytes};
    void* values[] = {log.data(), reinterpret_cast<void*>(log.size() - 1)};
    void* module = nullptr;
    if (const int error = cuModuleLoadDataEx(&module, image.c_str(), 2, options, values)) {
      throw GpuError("the driver did not take the kernels: " + describe(error) + (log[0] ? "\n" : "") +
                     log.c_str());
    }
    return module;
  }

  int allow_shared_memory(void* function) const override {
    int taken = 0;
    if (const int error = cuFuncGetAttribute(&taken, kStaticSharedBytes, function)) return error;
    return cuFuncSetAttribute(function, kMostDynamicSharedBytes, shared_bytes_limit - taken);
  }

  int launch(void* function, Grid grid, unsigned threads, unsigned shared_bytes, Overlap overlap,
             void* stream, const void* arguments, std::size_t) const override {
    void* parameters[] = {const_cast<void*>(arguments)};
    if (overlap != Overlap::None) {
      CudaLaunchAttribute attribute{kMayOverlapLastKernel, {1}};
      const CudaLaunch settings{{unsigned(grid.x), unsigned(grid.y), unsigned(grid.z)},
                                {threads, 1, 1},
                                shared_bytes + (overlap == Overlap::Whole),  // see `runs_beside_last`
                                stream,
                                &attribute,
                                1};
      return cuLaunchKernelEx(&settings, function, parameters, nullptr);
    }
    return launch_kernel(function, grid.x, grid.y, grid.z, threads, 1, 1, shared_bytes, stream, parameters,
                         nullptr);
  }

  int copy(void* to, const void* from, std::size_t bytes, int direction, void* stream) const override {
    return direction == kHostToDevice ? cuMemcpyHtoDAsync_v2(to, from, bytes, stream)
                                      : cuMemcpyDtoHAsync_v2(to, const_cast<void*>(from), bytes, stream);
  }

 private:
  // NVML, which found the GPU, numbers them otherwise.
  int find_device(const std::string& uuid) const {
    int count = 0;
    REQUIRE(cuDeviceGetCount, &count);
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      int device = 0;
      unsigned char bytes[16] = {};
      REQUIRE(cuDeviceGet, &device, ordinal);
      REQUIRE(cuDeviceGetUuid, bytes, device);
      std::string name = "GPU";
      for (int i = 0; i < 16; ++i) {
        char digits[3];
        std::snprintf(digits, sizeof digits, "%02x", bytes[i]);
        if (i == 0 || (i >= 4 && i <= 10 && i % 2 == 0)) name += '-';
        name += digits;
      }
      if (name == uuid) return device;
    }
    throw GpuError("CUDA does not show " + uuid + " (see CUDA_VISIBLE_DEVICES)");
  }

  HALOQ_CUDA_CALLS(DECLARE)
  void* context_ = nullptr;
};

}  // namespace

std::unique_ptr<Runtime> Runtime::open(Vendor vendor, const std::string& library,
                                       const std::string& address) {
  if (vendor == Vendor::Amd) return std::make_unique<Hip>(library, address);
  return std::make_unique<Cuda>(library, address);
}

}  // namespace haloq::gpu
