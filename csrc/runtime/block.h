// A piece of device memory: this header, then the data.
#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>

#include "runtime/format.h"

namespace softnpu::runtime {

// The chip counts memory in these units, and keeps blocks above kLargestSmall in a second pool.
inline constexpr size_t kUnit = 512;
inline constexpr size_t kLargestSmall = 1 << 20;

constexpr size_t in_units(size_t bytes) { return (bytes + kUnit - 1) / kUnit * kUnit; }

struct alignas(64) Block {
  size_t capacity;         // bytes of data
  size_t requested = 0;    // 0 once the block is freed
  uint64_t cached_at = 0;  // the cache's clock, for evicting the oldest
  uint32_t holds = 0;      // while there are any, it is not cached when it is freed
  c10::DeviceIndex device;
  Format format = Format::undefined;

  void* data() { return this + 1; }
  static Block* holding(void* data) { return static_cast<Block*>(data) - 1; }

  // From the operating system; null if that has no more.
  static Block* create(size_t capacity, c10::DeviceIndex device);
  void destroy();

  // Under AddressSanitizer, also forbids the bytes that were not requested.
  void set_requested(size_t bytes);
};

}  // namespace softnpu::runtime
