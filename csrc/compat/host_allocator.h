// The interface of an allocator of pinned memory, and its statistics.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include "compat/version.h"

namespace softnpu::compat {

#if SOFTNPU_TORCH_SINCE(2, 8)
using at::HostAllocator;
using at::setHostAllocator;
#else
struct HostAllocator : at::Allocator {
  virtual bool record_event(void* data, void* context, c10::Stream stream) = 0;
  virtual void empty_cache() = 0;
  virtual at::HostStats get_stats() = 0;
  virtual void reset_accumulated_stats() = 0;
  virtual void reset_peak_stats() = 0;
};

// This torch finds the allocator through the device's hooks alone.
inline void setHostAllocator(c10::DeviceType /*device*/, HostAllocator* /*allocator*/) {}
#endif

// Of an allocator without a cache, so that all which is allocated is active.
inline at::HostStats host_stats(const c10::CachingAllocator::Stat& blocks,
                                const c10::CachingAllocator::Stat& bytes) {
  at::HostStats stats;
#if SOFTNPU_TORCH_SINCE(2, 10)
  stats.allocations = stats.active_requests = blocks;
  stats.allocated_bytes = stats.active_bytes = bytes;
#else
  stats.allocation = stats.segment = blocks;
  stats.allocated_bytes = stats.reserved_bytes = bytes;
#endif
  stats.num_host_alloc = blocks.allocated;
  stats.num_host_free = blocks.freed;
  return stats;
}

}  // namespace softnpu::compat
