cmake_minimum_required(VERSION 3.26)
project(softnpu LANGUAGES CXX)

option(SOFTNPU_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
# Off for users, whose newer compiler may have new warnings.
option(SOFTNPU_WERROR "Make the compiler's warnings errors" OFF)

set(CMAKE_COMPILE_WARNING_AS_ERROR ${SOFTNPU_WERROR})
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # These settings let ccache store objects that use a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP REQUIRED COMPONENTS CXX)
include(cmake/Batches.cmake)
include(cmake/Torch.cmake)

add_library(options INTERFACE)
target_include_directories(options INTERFACE csrc)
target_link_libraries(options INTERFACE torch OpenMP::OpenMP_CXX)
target_compile_options(options INTERFACE -Wall -Wextra -Wno-psabi -Wno-missing-field-initializers)
if(SOFTNPU_SANITIZE)
  target_compile_options(options INTERFACE -fsanitize=address,undefined -fno-sanitize=vptr
                         -fno-sanitize-recover=all -g1
                         # Optimising instrumented code is slow, and only the kernels need it.
                         $<IF:$<STREQUAL:$<TARGET_PROPERTY:NAME>,_C>,-O0,-O1>)
  target_link_options(options INTERFACE -fsanitize=address,undefined)
endif()

file(GLOB simd_sources CONFIGURE_DEPENDS csrc/kernels/simd/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/kernels/*.cpp)

# pybind11 is the copy that ships with torch, so the two always agree on its internals.
Python_add_library(_C MODULE WITH_SOABI ${kernel_sources})
add_in_batches(_C 20 core runtime bridge graph check distributed python ops/define ops/shared)
add_in_batches(_C 5 ops/aten ops/npu)
target_link_libraries(_C PRIVATE options)
target_precompile_headers(_C PRIVATE <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h> <torch/library.h>)
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib")

# The linker keeps the first copy of an inline function. Adding the sets from the narrowest to the
# widest means that shared code never gets instructions that one of its callers lacks.
function(add_instruction_set name capability)
  add_library(kernels_${name} STATIC ${simd_sources})
  target_link_libraries(kernels_${name} PRIVATE options)
  target_compile_definitions(kernels_${name} PRIVATE
                             SOFTNPU_ISA=${name} CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  target_compile_options(kernels_${name} PRIVATE -O3 -fno-math-errno -fno-trapping-math -ffp-contract=fast ${ARGN})
  target_precompile_headers(kernels_${name} PRIVATE <ATen/cpu/vec/functional.h>)
  target_link_libraries(_C PRIVATE kernels_${name})
endfunction()

if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(baseline DEFAULT)
else()
  # Only processors without AVX2 run this one, and -O3 doubles its time to compile.
  add_instruction_set(baseline DEFAULT -O2)
  # Generic tuning splits unaligned 256-bit accesses, which no processor with AVX2 needs.
  add_instruction_set(avx2 AVX2 -march=x86-64-v3 -mtune=skylake)
  # GCC 12 warns about the undefined vectors in its own AVX-512 header.
  add_instruction_set(avx512 AVX512 -march=x86-64-v4 -mtune=icelake-server -mprefer-vector-width=512
                      $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

install(TARGETS _C LIBRARY DESTINATION softnpu)
# Makes importlib.metadata answer for torch-npu. A wheel may hold only one .dist-info, hence the
# older form, which pip also refuses to replace. An editable install finds the file in src.
if(NOT SKBUILD_STATE STREQUAL "editable")
  install(FILES src/torch_npu.egg-info DESTINATION .)
endif()
