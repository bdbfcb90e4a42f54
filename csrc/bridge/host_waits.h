// Which calls make the host wait for an accelerator.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

namespace softnpu::bridge {

// Whether the shape of this call's result depends on the data.
bool has_dynamic_shape(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

// Whether CUDA's sync debug mode would object to the call. Copies are not among these.
bool synchronizes(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

}  // namespace softnpu::bridge
