#include "kernels/scratch.h"

#include <unistd.h>

#include <array>

#include "kernels/arch/arch.h"

namespace softnpu::kernels {

float* Workspace::floats(int64_t count) {
  const size_t bytes = std::max<int64_t>(count, 1) * sizeof(float);
  return static_cast<float*>(
      blocks_.emplace_back(host::allocate(host::Memory::device, bytes)).data);
}

Matrix Workspace::matrix(int64_t rows, int64_t cols) {
  const int64_t stride = padded_stride(cols);
  return fp32_matrix(floats(rows * stride), rows, cols, stride);
}

float* thread_scratch(Slot slot, int64_t floats) {
  struct Buffer {
    host::Allocation memory;
    int64_t floats = 0;
  };
  thread_local std::array<Buffer, static_cast<size_t>(Slot::caller) + 1> buffers;
  Buffer& buffer = buffers[static_cast<size_t>(slot)];
  if (buffer.floats < floats) {
    buffer.memory = host::allocate(host::Memory::thread, floats * sizeof(float));
    buffer.floats = floats;
  }
  return static_cast<float*>(buffer.memory.data);
}

int64_t l2_cache_bytes() {
  constexpr int64_t kSmallest = arch::kSmallestL2Bytes;
  constexpr int64_t kLargest = 2 << 20;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t bytes =
      std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), kSmallest, kLargest);
  return bytes;
#else
  return kSmallest;
#endif
}

}  // namespace softnpu::kernels
