# The target `torch`, from the installed package's folders. find_package(Torch) would demand a CUDA
# toolkit beside torch's CUDA wheel.

# Torch is found without being imported, so that no installed backend loads into the build.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_missing ERROR_QUIET)
if(torch_missing)
  message(FATAL_ERROR "softnpu needs torch 2.13.0, but ${Python_EXECUTABLE} has no torch.")
endif()

file(STRINGS "${torch_root}/version.py" torch_version REGEX "^__version__")
if(NOT torch_version MATCHES "'2\\.13\\.0[+']")
  message(FATAL_ERROR "softnpu needs torch 2.13.0, but found ${torch_version}")
endif()

add_library(torch INTERFACE)
target_include_directories(torch SYSTEM INTERFACE
                           "${torch_root}/include" "${torch_root}/include/torch/csrc/api/include")
target_compile_definitions(torch INTERFACE AT_PER_OPERATOR_HEADERS)
foreach(library c10 torch_cpu torch_python)
  target_link_libraries(torch INTERFACE
                        "${torch_root}/lib/lib${library}${CMAKE_SHARED_LIBRARY_SUFFIX}")
endforeach()
