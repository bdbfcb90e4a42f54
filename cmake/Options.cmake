# How all C++ is compiled. The target `options` carries the flags.
include_guard(GLOBAL)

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
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # These settings spare a miss the preprocessor, and let ccache store objects that use a
  # precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_DEPEND=1
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
endif()

add_library(options INTERFACE)
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH repository)
target_include_directories(options INTERFACE ${repository}/csrc)
target_compile_options(options INTERFACE -Wall -Wextra -Wno-psabi -Wno-missing-field-initializers)
# GCC would spend a tenth of its time collecting garbage in units that need under 1 GiB.
target_compile_options(options INTERFACE $<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=1048576>)
if(SOFTNPU_SANITIZE)
  target_compile_options(options INTERFACE -fsanitize=address,undefined -fno-sanitize=vptr
                         -fno-sanitize-recover=all -g1
                         # Optimising instrumented code is slow, and only the kernels need it.
                         $<IF:$<IN_LIST:$<TARGET_PROPERTY:NAME>,backend$<SEMICOLON>_C>,-O0,-O1>)
  target_link_options(options INTERFACE -fsanitize=address,undefined)
endif()
