#include "runtime/block.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
#endif

namespace softnpu::runtime {
namespace {

// Blocks from this size are mapped on their own, so that releasing one shrinks the process.
constexpr size_t kMappedFrom = 128 << 10;
constexpr size_t kHugePage = 2 << 20;

void* map_pages(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return memory;
}

}  // namespace

Block* Block::create(size_t capacity, c10::DeviceIndex device) {
  const size_t bytes = sizeof(Block) + capacity;
  void* memory =
      capacity >= kMappedFrom ? map_pages(bytes) : std::aligned_alloc(alignof(Block), bytes);
  return memory != nullptr ? new (memory) Block{.capacity = capacity, .device = device} : nullptr;
}

void Block::destroy() {
  ASAN_UNPOISON_MEMORY_REGION(data(), capacity);
  if (capacity >= kMappedFrom) {
    munmap(this, sizeof(Block) + capacity);
  } else {
    std::free(this);
  }
}

void Block::set_requested(size_t bytes) {
  requested = bytes;
  ASAN_POISON_MEMORY_REGION(data(), capacity);
  ASAN_UNPOISON_MEMORY_REGION(data(), bytes);
}

}  // namespace softnpu::runtime
