#include "runtime/block_cache.h"

#include <bit>

namespace softnpu::runtime {
namespace {

using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;

// With 8 classes to each doubling, a block is at most an eighth too large.
constexpr size_t kClassesPerDoubling = 8;
// A request may take a block up to this many classes above its own.
constexpr size_t kSpareClasses = 2;
// Reserved memory stays within 1.5 times the allocated peak, plus this.
constexpr size_t kCacheAllowance = 128 << 20;

size_t class_of(size_t bytes) {
  const size_t units = (bytes - 1) / kUnit;
  const size_t shift = std::bit_width(units / (2 * kClassesPerDoubling));
  return shift * kClassesPerDoubling + (units >> shift);
}

size_t class_capacity(size_t size_class) {
  const size_t shift = std::max<size_t>(size_class / kClassesPerDoubling, 1) - 1;
  return ((size_class - shift * kClassesPerDoubling + 1) << shift) * kUnit;
}

// Changes the total and the share of the pool that `size` belongs to.
void adjust(StatArray& stats, size_t size, size_t amount, int sign) {
  for (Stat* stat : {stats.data(), &stats[size > kLargestSmall ? 2 : 1]}) {
    sign > 0 ? stat->increase(amount) : stat->decrease(amount);
  }
}

template <class Body>
void for_each_stat(MemoryStats& stats, const Body& body) {
  for (StatArray* array : {&stats.allocation, &stats.segment, &stats.allocated_bytes,
                           &stats.reserved_bytes, &stats.requested_bytes}) {
    for (Stat& stat : *array) body(stat);
  }
}

size_t in_all_pools(const StatArray& stats) { return stats[0].current; }

}  // namespace

BlockCache::BlockCache(c10::DeviceIndex device, size_t capacity)
    : device_(device),
      capacity_(capacity),
      limit_(capacity),
      cached_(class_of(capacity) + kSpareClasses + 1) {
  stats_.max_split_size = -1;
}

Block* BlockCache::take(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes > limit_ || in_all_pools(stats_.allocated_bytes) + in_units(bytes) > limit_)
    throw_out_of_memory(bytes, capacity_);
  const size_t size_class = class_of(bytes);
  Block* block = reuse(size_class);
  if (block == nullptr) block = create(class_capacity(size_class), bytes);
  block->set_requested(bytes);
  block->format = Format::undefined;
  count(*block, +1);
  return block;
}

void BlockCache::give_back(Block* block) {
  const std::scoped_lock lock(mutex_);
  count(*block, -1);
  block->requested = 0;
  if (block->holds == 0) cache(block);
}

void BlockCache::cache(Block* block) {
  block->set_requested(0);
  const size_t size_class = class_of(block->capacity);
  if (block->capacity != class_capacity(size_class)) return destroy(block);
  block->cached_at = ++clock_;
  cached_[size_class].push_back(block);
}

Block* BlockCache::reuse(size_t size_class) {
  for (size_t i = size_class; i <= size_class + kSpareClasses; ++i) {
    if (cached_[i].empty()) continue;
    Block* block = cached_[i].back();
    cached_[i].pop_back();
    return block;
  }
  return nullptr;
}

Block* BlockCache::create(size_t capacity, size_t bytes) {
  const size_t peak = std::max<size_t>(stats_.allocated_bytes[0].peak,
                                       in_all_pools(stats_.allocated_bytes) + bytes);
  const size_t bound = std::min(peak + peak / 2 + kCacheAllowance, limit_);
  evict_down_to(bound - std::min(bound, capacity));
  // Near the limit the block is cut to size, and will not be cached.
  if (in_all_pools(stats_.reserved_bytes) + capacity > limit_) capacity = in_units(bytes);

  Block* block = Block::create(capacity, device_);
  if (block == nullptr) {
    ++stats_.num_alloc_retries;
    evict_down_to(0);
    block = Block::create(capacity, device_);
    if (block == nullptr) throw_out_of_memory(bytes, capacity_);
  }
  blocks_.insert(block);
  adjust(stats_.segment, capacity, 1, +1);
  adjust(stats_.reserved_bytes, capacity, capacity, +1);
  ++stats_.num_device_alloc;
  return block;
}

void BlockCache::evict_down_to(size_t reserved) {
  while (in_all_pools(stats_.reserved_bytes) > reserved) {
    std::deque<Block*>* oldest = nullptr;
    for (std::deque<Block*>& blocks : cached_) {
      if (!blocks.empty() &&
          (oldest == nullptr || blocks.front()->cached_at < oldest->front()->cached_at)) {
        oldest = &blocks;
      }
    }
    if (oldest == nullptr) return;
    destroy(oldest->front());
    oldest->pop_front();
  }
}

void BlockCache::destroy(Block* block) {
  adjust(stats_.segment, block->capacity, 1, -1);
  adjust(stats_.reserved_bytes, block->capacity, block->capacity, -1);
  ++stats_.num_device_free;
  blocks_.erase(block);
  block->destroy();
}

void BlockCache::count(const Block& block, int sign) {
  adjust(stats_.allocation, block.capacity, 1, sign);
  adjust(stats_.allocated_bytes, block.capacity, in_units(block.requested), sign);
  adjust(stats_.requested_bytes, block.capacity, block.requested, sign);
}

void BlockCache::refuse(size_t bytes, size_t capacity) {
  const std::scoped_lock lock(mutex_);
  throw_out_of_memory(bytes, capacity);
}

void BlockCache::throw_out_of_memory(size_t bytes, size_t capacity) {
  using c10::CachingDeviceAllocator::format_size;
  evict_down_to(0);
  ++stats_.num_ooms;
  const size_t allocated = in_all_pools(stats_.allocated_bytes);
  const size_t reserved = in_all_pools(stats_.reserved_bytes);
  TORCH_CHECK_WITH(
      OutOfMemoryError, false, "NPU out of memory. Tried to allocate ", format_size(bytes),
      " (NPU ", static_cast<int>(device_), "; ", format_size(capacity), " total capacity; ",
      format_size(allocated), " already allocated; ", format_size(allocated), " current active; ",
      format_size(capacity - std::min(capacity, reserved)), " free; ",
      limit_ < capacity ? format_size(limit_) + " allowed; " : "", format_size(reserved),
      " reserved in total by PyTorch). SOFTNPU_MEMORY sets the capacity.");
}

void BlockCache::release_cached() {
  const std::scoped_lock lock(mutex_);
  evict_down_to(0);
}

Block* BlockCache::find(const void* address) const {
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) return nullptr;
  Block* block = *std::prev(after);
  const char* end = static_cast<char*>(block->data()) + block->capacity;
  return std::less<>()(address, end) ? block : nullptr;
}

bool BlockCache::contains(const void* address) {
  const std::scoped_lock lock(mutex_);
  return find(address) != nullptr;
}

std::shared_ptr<void> BlockCache::hold(const void* address) {
  const std::scoped_lock lock(mutex_);
  Block* block = find(address);
  // A block that is cached already would be cached twice.
  if (block == nullptr || (block->requested == 0 && block->holds == 0)) return nullptr;
  ++block->holds;
  return {block, [this](Block* held) {
            const std::scoped_lock lock(mutex_);
            if (--held->holds == 0 && held->requested == 0) cache(held);
          }};
}

Allocation BlockCache::live_allocation(const void* address) {
  std::shared_ptr<void> held = hold(address);
  if (!held) return {};
  auto* block = static_cast<Block*>(held.get());
  const std::scoped_lock lock(mutex_);
  return {reinterpret_cast<uintptr_t>(block->data()), block->requested, std::move(held)};
}

double BlockCache::fraction() {
  const std::scoped_lock lock(mutex_);
  return fraction_;
}

void BlockCache::set_fraction(double fraction) {
  TORCH_CHECK_VALUE(fraction >= 0 && fraction <= 1,
                    "The memory fraction must lie between 0 and 1, but got ", fraction);
  const std::scoped_lock lock(mutex_);
  fraction_ = fraction;
  limit_ = static_cast<size_t>(fraction * static_cast<double>(capacity_));
  evict_down_to(limit_);
}

MemoryStats BlockCache::stats() {
  const std::scoped_lock lock(mutex_);
  MemoryStats stats = stats_;
  // No block waits for a stream after it is freed, so active and allocated are the same.
  stats.active = stats.allocation;
  stats.active_bytes = stats.allocated_bytes;
  return stats;
}

void BlockCache::reset_peaks() {
  const std::scoped_lock lock(mutex_);
  for_each_stat(stats_, [](Stat& stat) { stat.reset_peak(); });
}

void BlockCache::reset_totals() {
  const std::scoped_lock lock(mutex_);
  for_each_stat(stats_, [](Stat& stat) { stat.reset_accumulated(); });
  stats_.num_alloc_retries = stats_.num_ooms = stats_.num_device_alloc = stats_.num_device_free = 0;
}

std::vector<BlockRecord> BlockCache::snapshot() {
  const std::scoped_lock lock(mutex_);
  std::vector<BlockRecord> records;
  records.reserve(blocks_.size());
  for (Block* block : blocks_) {
    records.push_back({reinterpret_cast<uintptr_t>(block->data()), block->capacity,
                       in_units(block->requested), block->requested,
                       block->capacity > kLargestSmall});
  }
  return records;
}

}  // namespace softnpu::runtime
