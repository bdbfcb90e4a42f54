# A toolchain file, for building on another architecture with Debian's g++-aarch64-linux-gnu:
#   cmake --toolchain $PWD/cmake/Aarch64.cmake -S csrc/kernels -B build/arm/kernels
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
