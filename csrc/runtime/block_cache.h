// One device's memory. Freed blocks are kept by size class and reused, most recent first, because
// fresh pages cost more to touch than most kernels take to run.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <deque>
#include <mutex>
#include <set>
#include <vector>

#include "runtime/allocation.h"
#include "runtime/block.h"

namespace softnpu::runtime {

using MemoryStats = c10::CachingDeviceAllocator::DeviceStats;

struct BlockRecord {
  uintptr_t address;
  size_t capacity;
  size_t allocated;
  size_t requested;
  bool large;
};

class BlockCache {
 public:
  BlockCache(c10::DeviceIndex device, size_t capacity);

  // Throws c10::OutOfMemoryError. `bytes` is not 0.
  Block* take(size_t bytes);
  // Throws as take() does on a device of that capacity.
  [[noreturn]] void refuse(size_t bytes, size_t capacity);
  void give_back(Block* block);
  void release_cached();

  // Whether the address lies in one of this device's blocks.
  bool contains(const void* address);
  // Keeps that block from being reused until the result is dropped. Null if there is none.
  std::shared_ptr<void> hold(const void* address);
  // The bytes that were requested of that block, held. None if it has been freed.
  Allocation live_allocation(const void* address);

  size_t capacity() const { return capacity_; }
  double fraction();
  void set_fraction(double fraction);

  MemoryStats stats();
  void reset_peaks();
  void reset_totals();
  std::vector<BlockRecord> snapshot();

  // Held across a fork, so that the child can still free tensors.
  std::mutex& mutex() { return mutex_; }

 private:
  Block* find(const void* address) const;
  void cache(Block* block);
  Block* reuse(size_t size_class);
  Block* create(size_t capacity, size_t bytes);
  void evict_down_to(size_t reserved);
  void destroy(Block* block);
  void count(const Block& block, int sign);
  [[noreturn]] void throw_out_of_memory(size_t bytes, size_t capacity);

  const c10::DeviceIndex device_;
  const size_t capacity_;
  std::mutex mutex_;
  double fraction_ = 1;
  size_t limit_;
  uint64_t clock_ = 0;
  std::vector<std::deque<Block*>> cached_;  // by size class, oldest first
  std::set<Block*, std::less<>> blocks_;
  MemoryStats stats_;
};

}  // namespace softnpu::runtime
