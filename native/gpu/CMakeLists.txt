# The kernels, as one file for each target, beside the module that loads them.
set(HALOQ_KERNELS gfx1151.hsaco sm_80.ptx sm_90a.ptx CACHE STRING "Fewer make a quicker build, for fewer GPUs")
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS kernels/* targets/* ../formats/*)
file(GLOB shared_headers CONFIGURE_DEPENDS ../*.h)
foreach(code ${HALOQ_KERNELS})
  add_custom_command(
    OUTPUT ${code}
    COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/compile_kernels.py ${code}
    DEPENDS ${kernel_sources} ${shared_headers} kernels.h compile_kernels.py
  )
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${code} DESTINATION haloq/native)
endforeach()
add_custom_target(kernels ALL DEPENDS ${HALOQ_KERNELS})

pybind11_add_module(_gpu NO_EXTRAS attention.cpp device.cpp device_graphs.cpp device_launches.cpp device_queues.cpp launches.cpp module.cpp products.cpp recurrent.cpp row_fusion.cpp runtime.cpp sample.cpp)
target_link_libraries(_gpu PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)

install(TARGETS _gpu DESTINATION haloq/native)
