# The gfx1151 kernels, as one code object that lies beside the module which loads it.
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/* targets/* ../formats/*.h ../formats/grids/*)
add_custom_command(
  OUTPUT gfx1151.hsaco
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/compile_kernels.py gfx1151.hsaco
  DEPENDS ${kernel_sources} kernels.h ../operations.h ../sampling.h compile_kernels.py
)
add_custom_target(kernels ALL DEPENDS gfx1151.hsaco)

pybind11_add_module(_gpu NO_EXTRAS device.cpp device_graphs.cpp device_queues.cpp launches.cpp module.cpp products.cpp runtime.cpp sample.cpp)
target_link_libraries(_gpu PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)

install(TARGETS _gpu DESTINATION haloq/native)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/gfx1151.hsaco DESTINATION haloq/native)
