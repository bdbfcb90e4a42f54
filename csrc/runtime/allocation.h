// The memory behind a bare address, for code that is handed one in place of a tensor.
#pragma once

#include <cstdint>
#include <memory>

namespace softnpu::runtime {

struct Allocation {
  bool covers(uintptr_t address, size_t size) const {
    return address - begin < bytes && size <= bytes - (address - begin);
  }

  uintptr_t begin = 0;
  size_t bytes = 0;
  std::shared_ptr<void> hold;  // keeps the memory valid, even if it is freed
};

// A live allocation of a device, or a pinned one. Empty if the address lies in neither.
Allocation allocation_at(uintptr_t address);

}  // namespace softnpu::runtime
