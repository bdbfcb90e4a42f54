#include "runtime/pinned_memory.h"

#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "runtime/device.h"
#include "runtime/watcher.h"

namespace softnpu::runtime {
namespace {

class PinnedAllocator final : public compat::HostAllocator {
 public:
  static PinnedAllocator& instance() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    if (data != nullptr) {
      const std::scoped_lock lock(mutex_);
      sizes_.emplace(static_cast<const char*>(data), bytes);
      use_.blocks.increase(1);
      use_.bytes.increase(bytes);
    }
    return {data, data, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool record_event(void* data, void* /*context*/, c10::Stream /*stream*/) override {
    return holds(data);
  }
  void empty_cache() override {}

  PinnedUse use() {
    const std::scoped_lock lock(mutex_);
    return use_;
  }

  at::HostStats get_stats() override {
    const auto [blocks, bytes] = use();
    return compat::host_stats(blocks, bytes);
  }

  void reset_accumulated_stats() override {
    const std::scoped_lock lock(mutex_);
    use_.blocks.reset_accumulated();
    use_.bytes.reset_accumulated();
  }

  void reset_peak_stats() override {
    const std::scoped_lock lock(mutex_);
    use_.blocks.reset_peak();
    use_.bytes.reset_peak();
  }

  bool holds(const void* address) {
    const std::scoped_lock lock(mutex_);
    const auto after = sizes_.upper_bound(address);
    return after != sizes_.begin() &&
           std::less<>()(address, std::prev(after)->first + std::prev(after)->second);
  }

 private:
  // The lock is held across a fork, so that the child can still free what it inherits.
  PinnedAllocator() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static void release(void* data) {
    if (data == nullptr) return;
    PinnedAllocator& self = instance();
    std::unique_lock lock(self.mutex_);
    const size_t bytes = self.sizes_.extract(static_cast<const char*>(data)).mapped();
    self.use_.blocks.decrease(1);
    self.use_.bytes.decrease(bytes);
    lock.unlock();
    notify(&Watcher::unpinned, data, bytes);
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<const char*, size_t, std::less<>> sizes_;
  PinnedUse use_;
};

[[maybe_unused]] const bool host_allocator_registered =
    (compat::setHostAllocator(kNpu, &pinned_allocator()), true);

}  // namespace

compat::HostAllocator& pinned_allocator() { return PinnedAllocator::instance(); }
PinnedUse pinned_use() { return PinnedAllocator::instance().use(); }
bool is_pinned(const void* address) { return PinnedAllocator::instance().holds(address); }

}  // namespace softnpu::runtime
