// Pinned host memory. Nothing needs locking in place here, so this only remembers what is pinned.
#pragma once

#include "compat/host_allocator.h"
#include "runtime/allocation.h"

namespace softnpu::runtime {

compat::HostAllocator& pinned_allocator();

struct PinnedUse {
  c10::CachingAllocator::Stat blocks;
  c10::CachingAllocator::Stat bytes;
};

PinnedUse pinned_use();

// True for any address inside a pinned allocation.
bool is_pinned(const void* address);
// That allocation, or an empty one.
Allocation pinned_allocation(const void* address);

}  // namespace softnpu::runtime
