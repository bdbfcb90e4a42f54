# The target `torch` and the variables `torch_series` and `torch_includes`, if there is a torch. They
# come from its folders, as find_package(Torch) would demand a CUDA toolkit beside torch's CUDA wheel.

set(torch_root "${SOFTNPU_TORCH}")
if(NOT torch_root)
  # Torch is found without being imported, so that no installed backend loads into the build.
  execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/find_torch.py"
                  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
if(NOT torch_root)
  return()
endif()

# The rule of softnpu/_install/backends.py: the releases of a series share a backend, and a
# pre-release has its own.
file(STRINGS "${torch_root}/version.py" torch_version REGEX "^__version__")
string(REGEX REPLACE "[^'\"]*['\"]([^+'\"]*).*" "\\1" torch_version "${torch_version}")
string(REGEX REPLACE "^([0-9]+\\.[0-9]+)\\.[0-9]+(\\.post[0-9]+)?$" "\\1" torch_series "${torch_version}")
if(torch_version VERSION_LESS 2.7.1)
  message(FATAL_ERROR "softnpu needs torch 2.7.1 or later, but ${torch_root} is ${torch_version}")
endif()

# conda-forge keeps the libraries and most headers in the environment's own lib/ and include/.
file(REAL_PATH "${torch_root}/lib/libc10${CMAKE_SHARED_LIBRARY_SUFFIX}" torch_prefix)
cmake_path(GET torch_prefix PARENT_PATH torch_prefix)
cmake_path(GET torch_prefix PARENT_PATH torch_prefix)
set(torch_includes "${torch_prefix}/include" "${torch_prefix}/include/torch/csrc/api/include"
                   "${torch_root}/include")

add_library(torch INTERFACE)
target_include_directories(torch SYSTEM INTERFACE ${torch_includes})
target_compile_definitions(torch INTERFACE AT_PER_OPERATOR_HEADERS)
foreach(library c10 torch_cpu torch_python)
  target_link_libraries(torch INTERFACE "${torch_root}/lib/lib${library}${CMAKE_SHARED_LIBRARY_SUFFIX}")
endforeach()
