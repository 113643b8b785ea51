#include "gpu/runtime.h"

#include <dlfcn.h>

namespace haloq::gpu {

Runtime::Runtime(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw GpuError(std::string("the HIP runtime did not load: ") + dlerror());
  const auto bind = [&]<class Call>(Call& call, const char* name) {
    call = reinterpret_cast<Call>(dlsym(handle, name));
    if (!call) throw GpuError(library + " is not a HIP runtime: it has no " + name);
  };
#define BIND(name, ...) bind(name, #name);
  HALOQ_HIP_CALLS(BIND)
  BIND(hipGetErrorString, int)
}

}  // namespace haloq::gpu
