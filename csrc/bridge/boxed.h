// The route of every operator that has a CPU kernel and no kernel of ours.
#pragma once

#include <ATen/core/stack.h>

namespace softnpu::bridge {

// This route for one of ATen's operators, even if that has a kernel of ours.
std::function<void(torch::jit::Stack&)> boxed_route(const char* name, const char* overload);

// Call it after our own kernels are registered.
void register_bridge();

}  // namespace softnpu::bridge
