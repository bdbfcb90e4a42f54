cmake_minimum_required(VERSION 3.26)
project(softnpu LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP REQUIRED COMPONENTS CXX)
include(cmake/Options.cmake)
include(cmake/Batches.cmake)
include(cmake/Torch.cmake)

add_subdirectory(csrc/kernels)

# pybind11 is the copy that ships with torch, so the two always agree on its internals.
Python_add_library(_C MODULE WITH_SOABI)
add_in_batches(_C 20 core runtime bridge graph check distributed python ops/define ops/shared)
# These sizes keep the rebuild after a change to one operator under half a minute.
add_in_batches(_C 5 ops/aten)
add_in_batches(_C 10 ops/npu)
join_batches(core bridge graph)
join_batches(runtime distributed)
join_batches(ops/define ops/shared)
join_batches(ops/npu ops/npu/training)
join_batches(ops/npu/activations ops/npu/cache ops/npu/rotary)
join_batches(ops/npu/norm ops/npu/quant)
target_link_libraries(_C PRIVATE options torch OpenMP::OpenMP_CXX softnpu_kernels)
target_precompile_headers(_C PRIVATE <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h> <torch/library.h>)
set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib")

install(TARGETS _C LIBRARY DESTINATION softnpu)
# Makes importlib.metadata answer for torch-npu. A wheel may hold only one .dist-info, hence the
# older form, which pip also refuses to replace. An editable install finds the file in src.
if(NOT SKBUILD_STATE STREQUAL "editable")
  install(FILES src/torch_npu.egg-info DESTINATION .)
endif()
