// Whether this thread is capturing a graph. csrc/graph/ does the capturing.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/Exception.h>

#include <string_view>

namespace softnpu::runtime {

// A capturing thread includes this key, and its backward passes inherit it. It is the last stop
// before the backend, below autograd, autocast and dispatch modes. PyTorch reserves it for fake
// tensors written in C++, and registers nothing there.
inline constexpr c10::DispatchKey kCaptureKey = c10::DispatchKey::Fake;

// False inside a call that is being recorded, since a replay repeats that call as a whole.
inline bool is_capturing() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  return keys.included_.has(kCaptureKey) && !keys.excluded_.has(kCaptureKey);
}

inline void refuse_during_capture(std::string_view what) {
  TORCH_CHECK(!is_capturing(), what,
              " is not allowed while a graph is being captured: the work has not run yet.");
}

}  // namespace softnpu::runtime
