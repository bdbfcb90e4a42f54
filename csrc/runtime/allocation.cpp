#include "runtime/allocation.h"

#include <bit>

#include "runtime/allocator.h"
#include "runtime/block_cache.h"
#include "runtime/pinned_memory.h"

namespace softnpu::runtime {

Allocation allocation_at(uintptr_t address) {
  const auto* pointer = std::bit_cast<const void*>(address);
  const std::optional<c10::DeviceIndex> device = device_holding(pointer);
  return device ? cache_of(*device).live_allocation(pointer) : pinned_allocation(pointer);
}

}  // namespace softnpu::runtime
