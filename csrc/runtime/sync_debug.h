// torch.npu.set_sync_debug_mode: a warning or an error wherever the host would wait for the device.
#pragma once

#include <c10/util/Exception.h>

#include <atomic>
#include <utility>

namespace softnpu::runtime {

enum class SyncDebugMode : uint8_t { off, warn, error };

inline std::atomic<SyncDebugMode> sync_debug_mode = SyncDebugMode::off;

// In its scope, this thread does what is one kernel on the chip, and may look at any value.
class InsideKernel {
 public:
  InsideKernel() : previous_(std::exchange(is_active, true)) {}
  ~InsideKernel() { is_active = previous_; }
  InsideKernel(const InsideKernel&) = delete;
  InsideKernel& operator=(const InsideKernel&) = delete;

  static inline thread_local bool is_active = false;

 private:
  bool previous_;
};

inline bool notes_syncs() {
  return sync_debug_mode != SyncDebugMode::off && !InsideKernel::is_active;
}

inline void note_sync() {
  if (!notes_syncs()) return;
  constexpr const char* kMessage = "called a synchronizing NPU operation";
  TORCH_CHECK(sync_debug_mode != SyncDebugMode::error, kMessage);
  TORCH_WARN(kMessage);
}

}  // namespace softnpu::runtime
