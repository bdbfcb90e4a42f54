#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace softnpu::compat {

// Where the kernel that serves this key was registered. Empty if there is none.
std::string place_of_kernel(const c10::OperatorHandle& op, c10::DispatchKey key);

// Before torch 2.13, DispatchKey::Fake lies above dispatch modes and tensor subclasses, which are
// then run with that key switched off. If the call is due to one of them, this hands it over with
// the key left on, so that a fallback there sees the calls that they make, and returns true.
bool pass_below_python(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack);

}  // namespace softnpu::compat
