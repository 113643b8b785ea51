cmake_minimum_required(VERSION 3.21)
project(haloq LANGUAGES CXX)

option(HALOQ_WERROR "Treat warnings as errors" OFF)
option(HALOQ_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

# The compiler must not fuse a product and a sum by itself: results would then depend on the instruction set.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
if(HALOQ_WERROR)
  add_compile_options(-Werror)
endif()
if(HALOQ_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include_directories(native)

add_subdirectory(native)
add_subdirectory(native/io)
add_subdirectory(native/gpu)
