// Runs a pointwise kernel on tensors, with PyTorch's broadcasting, output strides and checks.
#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>

#include "kernels/pointwise.h"

namespace softnpu::ops {

using Operands = std::initializer_list<std::reference_wrapper<const at::Tensor>>;

// Whether the operands are on one device and have one dtype that the kernels take. The bridge
// serves the other cases, or gives their errors.
bool suits_pointwise(Operands operands);

at::Tensor map(kernels::Function function, Operands inputs, kernels::Constants constants = {});

// Writes to the first input.
void map_in_place(kernels::Function function, Operands inputs, kernels::Constants constants = {});

}  // namespace softnpu::ops
