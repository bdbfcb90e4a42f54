// What a kernel's pointers may reach.
//
// A pointer's lane holds an address, and above it the number, from 1, of the parameter that it came
// from. It may reach only that tensor. One that was made from an integer has the number 0, and may
// reach any live allocation of the device or of pinned memory.
#pragma once

#include <span>

#include "runtime/allocation.h"
#include "triton/program.h"

namespace softnpu::triton {

using runtime::Allocation;

inline constexpr int kAddressBits = 48;

inline uintptr_t address_of(Lane pointer) { return pointer & ((Lane{1} << kAddressBits) - 1); }
inline size_t origin_of(Lane pointer) { return static_cast<uint64_t>(pointer) >> kAddressBits; }

class Memory {
 public:
  // One for each parameter. That of a number is empty.
  explicit Memory(std::span<const Allocation> tensors) : tensors_(tensors) {}

  // Null if the pointer has no right to that many bytes.
  const Allocation* find(Lane pointer, size_t bytes);
  // Null for a pointer that came from no parameter.
  const Allocation* tensor_of(Lane pointer) const {
    return origin_of(pointer) - 1 < tensors_.size() ? &tensors_[origin_of(pointer) - 1] : nullptr;
  }

 private:
  std::span<const Allocation> tensors_;
  Allocation latest_;
};

}  // namespace softnpu::triton
