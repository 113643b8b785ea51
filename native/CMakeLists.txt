# haloq.native._core: the operations' interface and the CPU back end.

# A digest of all native sources goes into each result's fingerprint.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.h *.cpp *.hip *.py CMakeLists.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source ${sources})
  file(SHA256 ${source} digest)
  string(SHA256 build "${build}${digest}")
endforeach()
file(CONFIGURE OUTPUT build.cpp CONTENT "namespace haloq { extern const char kBuild[] = \"${build}\"; }\n")

pybind11_add_module(_core bindings/module.cpp bindings/operations.cpp checks.cpp tensor.cpp
                    cpu/cpu_backend.cpp cpu/thread_pool.cpp ${CMAKE_CURRENT_BINARY_DIR}/build.cpp)
target_link_libraries(_core PRIVATE Threads::Threads)
install(TARGETS _core DESTINATION haloq/native)

file(GLOB kernels CONFIGURE_DEPENDS cpu/kernels/*.cpp)
function(add_kernels instruction_set)
  add_library(${instruction_set} OBJECT ${kernels})
  target_compile_options(${instruction_set} PRIVATE ${ARGN})
  target_link_libraries(_core PRIVATE ${instruction_set})
endfunction()

# In this order: of an inline function that they share, the linker keeps the first copy, which any CPU can run.
add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -DHALOQ_AVX2 -mavx2 -mfma -mf16c -mtune=znver3)
  set(avx512_flags -DHALOQ_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mtune=znver3)
  add_kernels(avx512 ${avx512_flags})
  add_kernels(avx512vnni ${avx512_flags} -DHALOQ_VNNI -mavx512vnni -mavx512vbmi -mavx512bitalg)
endif()
