# Builds _shim.so, the c10d::Backend, against one installed PyTorch. The target `ucc_rs` is the same
# backend for C++ programs, with no Python.
#
# find_package(Torch) is avoided on purpose: with a CUDA build of PyTorch it demands the CUDA
# toolkit, which the shim does not need.
cmake_minimum_required(VERSION 3.18)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE None CACHE STRING "None uses only the flags in this file")
endif()
project(ucc_rs_shim LANGUAGES CXX)

set(TORCH_ROOT "" CACHE PATH "The folder that holds torch/__init__.py")
set(TORCH_INCLUDE "" CACHE PATH "The folder that holds ATen, c10 and torch")
set(PYTHON_INCLUDE "" CACHE PATH "The folder that holds Python.h")
set(BRIDGE_DIR "" CACHE PATH "The folder that holds the generated bridge.h and bridge.cc")
set(NATIVE_LIBRARY "" CACHE FILEPATH "The path of _native.abi3.so")
option(UCC_RS_WERROR "Treat compiler warnings as errors" OFF)

function(require variable path)
  if(NOT EXISTS "${path}")
    message(FATAL_ERROR "'${path}' does not exist. Check -D${variable}.")
  endif()
endfunction()
require(TORCH_ROOT "${TORCH_ROOT}/lib/libtorch_python.so")
require(TORCH_INCLUDE "${TORCH_INCLUDE}/torch/csrc/distributed/c10d/Backend.hpp")
require(PYTHON_INCLUDE "${PYTHON_INCLUDE}/Python.h")
require(BRIDGE_DIR "${BRIDGE_DIR}/bridge.cc")
require(NATIVE_LIBRARY "${NATIVE_LIBRARY}")

# Parsing PyTorch's headers takes most of the build, so each library is compiled as two units,
# which take about equally long. They share the hot one.
set(hot_sources
    src/backend/backend.cpp
    src/backend/blocking.cpp
    src/backend/collectives.cpp
    src/backend/lazy_views.cpp
    src/backend/point_to_point.cpp
    src/bridge/function_table.cpp
    src/tensors/dense_plan.cpp
    src/tensors/operand.cpp
    src/tensors/resize_guard.cpp
    src/work/call.cpp
    src/work/finished_work.cpp
    src/work/future_callback.cpp
    src/work/pool.cpp
    src/work/work.cpp)
set(cold_sources
    src/backend/child_groups.cpp
    src/backend/gloo_stand_in.cpp
    src/backend/life_cycle.cpp
    src/backend/profiling.cpp
    src/backend/reconfigure.cpp
    src/backend/sparse_all_reduce.cpp
    src/base/openmp.cpp
    src/bridge/store.cpp
    src/device/own_stream.cpp
    src/device/reduce.cpp
    src/device/stream.cpp
    src/device/stream_sync.cpp
    src/tensors/shared_tensors.cpp)
set(python_sources src/backend/direct_calls.cpp src/backend/module.cpp src/base/interpreter.cpp
                   src/work/python_future.cpp)
set(library_sources src/library/create_backend.cpp src/library/no_interpreter.cpp)

# The generated file holds two units: see rust/bridge/build.rs.
add_library(bridge OBJECT "${BRIDGE_DIR}/bridge.cc")
add_library(bridge_runtime OBJECT "${BRIDGE_DIR}/bridge.cc")
target_compile_definitions(bridge_runtime PRIVATE UCC_RS_CXX_RUNTIME)
target_compile_options(bridge PRIVATE -O1)

add_library(hot OBJECT ${hot_sources})
add_library(_shim MODULE ${cold_sources} ${python_sources})
add_library(ucc_rs SHARED ${cold_sources} ${library_sources})
set_target_properties(
  hot _shim ucc_rs bridge bridge_runtime
  PROPERTIES CXX_STANDARD 20
             CXX_STANDARD_REQUIRED ON
             CXX_VISIBILITY_PRESET hidden
             VISIBILITY_INLINES_HIDDEN ON
             POSITION_INDEPENDENT_CODE ON)
foreach(target hot _shim ucc_rs)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${target} SYSTEM PRIVATE "${TORCH_INCLUDE}" "${BRIDGE_DIR}")
  target_include_directories(${target} PRIVATE include src)
  target_compile_definitions(${target} PRIVATE NDEBUG)
  target_compile_options(
    ${target} PRIVATE -Wall -Wextra $<$<BOOL:${UCC_RS_WERROR}>:-Werror>
                      $<$<CXX_COMPILER_ID:Clang>:-Wno-inconsistent-missing-override>)
endforeach()
# -O1 keeps the first start short. -O2 takes 0.3 µs off each call, for a few seconds more.
target_compile_options(hot PRIVATE -O2)
target_compile_options(_shim PRIVATE -O1)
target_compile_options(ucc_rs PRIVATE -O1)
set(common_libraries hot bridge bridge_runtime "${NATIVE_LIBRARY}"
                     "${TORCH_ROOT}/lib/libtorch_cpu.so" "${TORCH_ROOT}/lib/libc10.so" -pthread
                     ${CMAKE_DL_LIBS})

# There is no rpath. The libraries are found by soname among those that are already loaded, so a
# cached shim survives a moved environment.
set_target_properties(_shim PROPERTIES PREFIX "" SKIP_BUILD_RPATH ON)
target_include_directories(_shim SYSTEM PRIVATE "${PYTHON_INCLUDE}")
target_link_libraries(_shim PRIVATE ${common_libraries} "${TORCH_ROOT}/lib/libtorch_python.so")

# The CMake package has its own copy of the Rust library beside this one.
set_target_properties(ucc_rs PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH
                                                                    "$ORIGIN;${TORCH_ROOT}/lib")
target_link_libraries(ucc_rs PRIVATE ${common_libraries})
configure_file(ucc_rs-config.cmake.in ucc_rs-config.cmake @ONLY)
