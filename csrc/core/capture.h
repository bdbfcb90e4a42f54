// Whether this thread is capturing a graph. csrc/graph/ does the capturing.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/Exception.h>

#include <string_view>

namespace softnpu::core {

// A capturing thread includes this key, and its backward passes inherit it. It is the last stop
// before the backend, below autograd, autocast and dispatch modes. PyTorch reserves it for fake
// tensors written in C++, and registers nothing there.
inline constexpr c10::DispatchKey kCaptureKey = c10::DispatchKey::Fake;

enum class Capture : uint8_t {
  off,
  recording,    // the next call becomes a step of the graph
  inside_step,  // a replay repeats the running call as a whole
};

inline Capture capture_state() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  if (!keys.included_.has(kCaptureKey)) return Capture::off;
  return keys.excluded_.has(kCaptureKey) ? Capture::inside_step : Capture::recording;
}

inline bool is_capturing() { return capture_state() != Capture::off; }
inline bool is_recording() { return capture_state() == Capture::recording; }

inline void refuse_during_capture(std::string_view what) {
  TORCH_CHECK(!is_recording(), what,
              " is not allowed while a graph is being captured: the work has not run yet.");
}

}  // namespace softnpu::core
