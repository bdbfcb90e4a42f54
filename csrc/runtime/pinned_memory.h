// Pinned host memory. Nothing needs locking in place here, so this only remembers what is pinned.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

namespace softnpu::runtime {

at::HostAllocator& pinned_allocator();

// True for any address inside a pinned allocation.
bool is_pinned(const void* address);

}  // namespace softnpu::runtime
