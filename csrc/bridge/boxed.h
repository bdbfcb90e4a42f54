// The route of every operator that has a CPU kernel and no kernel of ours.
#pragma once

#include <ATen/core/stack.h>

namespace softnpu::bridge {

// Takes this route for an ATen operator, even if it has a kernel of ours.
void run_with_rules(const char* name, const char* overload, torch::jit::Stack& stack);

// Call it after our own kernels are registered.
void register_bridge();

}  // namespace softnpu::bridge
