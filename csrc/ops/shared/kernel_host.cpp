// Gives the kernels ATen's threads, so that torch.set_num_threads holds, and PyTorch's allocators.
#include <ATen/Parallel.h>
#include <c10/core/Allocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <omp.h>

#include "kernels/host.h"

namespace softnpu::kernels::host {

int64_t available_threads() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void run_shares(int64_t shares, FunctionRef<void(int64_t)> body) {
  at::parallel_for(0, shares, 1, [&](int64_t first, int64_t last) {
    for (int64_t share = first; share < last; ++share) body(share);
  });
}

void run_on_every_thread(FunctionRef<void(int64_t, int64_t)> body) {
#pragma omp parallel
  body(omp_get_thread_num(), omp_get_num_threads());
}

Allocation allocate(Memory memory, size_t bytes) {
  if (memory == Memory::thread) {
    // Past the CPU's allocator, which draws on the device's cache while the bridge runs.
    void* data = c10::alloc_cpu(bytes);
    return {data, {data, c10::free_cpu}};
  }
  const auto device = memory == Memory::cpu ? c10::DeviceType::CPU : c10::DeviceType::PrivateUse1;
  c10::DataPtr block = c10::GetAllocator(device)->allocate(bytes);
  return {block.get(), block.move_context()};
}

}  // namespace softnpu::kernels::host
