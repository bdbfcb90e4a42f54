# Builds the backend for one torch and one Python. tools/wheels.py gathers several in a wheel.
cmake_minimum_required(VERSION 3.24)
project(softnpu LANGUAGES CXX)

set(SOFTNPU_TORCH "" CACHE PATH "The folder of the package torch, which is the Python's own by default")
set(SOFTNPU_PYBIND11 "" CACHE PATH "pybind11's include folder, in place of the one that comes with torch")
set(SOFTNPU_KERNELS "" CACHE FILEPATH "libkernels.a from another build, since it serves every torch")
set(SOFTNPU_BACKENDS "" CACHE PATH "A folder of finished backends to install, in place of a new one")

find_package(Python REQUIRED COMPONENTS Interpreter)
include(cmake/Options.cmake)
include(cmake/Package.cmake)
include(cmake/Torch.cmake)

if(SOFTNPU_BACKENDS)
  install(DIRECTORY ${SOFTNPU_BACKENDS}/ DESTINATION softnpu/_compiled USE_SOURCE_PERMISSIONS)
elseif(TARGET torch)
  include(cmake/Backend.cmake)
else()
  message(STATUS "${Python_EXECUTABLE} has no torch, so `softnpu build` must compile the backend.")
endif()
