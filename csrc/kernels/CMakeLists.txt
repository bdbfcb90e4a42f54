# The kernels, as one static library. It needs neither torch nor Python, and builds by itself:
#   cmake -S csrc/kernels -B build/kernels && cmake --build build/kernels
# Link it whole and last; cmake/Backend.cmake says why.
cmake_minimum_required(VERSION 3.24)
project(softnpu_kernels LANGUAGES CXX)
include(../../cmake/Options.cmake)

file(GLOB common_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB simd_sources CONFIGURE_DEPENDS simd/*.cpp)

add_library(kernels STATIC ${common_sources})
target_link_libraries(kernels PRIVATE options)

# Builds simd/ into the namespace `name`. HEADERS are precompiled, with the standard ones.
function(add_instruction_set name)
  cmake_parse_arguments(PARSE_ARGV 1 set "" VECTOR_BYTES "HEADERS;OPTIONS")
  string(TOUPPER ${name} upper_name)
  add_library(kernels_${name} OBJECT ${simd_sources})
  target_link_libraries(kernels_${name} PRIVATE options)
  target_compile_options(kernels_${name} PRIVATE -fno-math-errno -fno-trapping-math -ffp-contract=fast ${set_OPTIONS})
  target_compile_definitions(kernels_${name} PRIVATE
                             SOFTNPU_ISA=${name} SOFTNPU_ISA_${upper_name} SOFTNPU_VECTOR_BYTES=${set_VECTOR_BYTES})
  target_precompile_headers(kernels_${name} PRIVATE <algorithm> <array> <atomic> <cmath> <cstring> <memory> <numeric>
                            <optional> <span> <string_view> <vector> ${set_HEADERS})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  include(arch/x86/instruction_sets.cmake)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  include(arch/arm/instruction_sets.cmake)
else()
  add_instruction_set(baseline VECTOR_BYTES 16 OPTIONS -O3)
endif()
