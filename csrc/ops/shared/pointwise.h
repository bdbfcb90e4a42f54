// Runs a pointwise kernel on tensors, with PyTorch's broadcasting, output strides and checks.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "kernels/pointwise.h"

namespace softnpu::ops {

using Operand = std::reference_wrapper<const at::Tensor>;
using Operands = at::ArrayRef<Operand>;

// Whether the operands are on one device and have one dtype that the kernels take. The bridge
// serves the other cases, or gives their errors.
bool suits_pointwise(Operands operands);

at::Tensor map(kernels::Function function, Operands inputs, kernels::Constants constants = {});

// Writes to the first input.
void map_in_place(kernels::Function function, Operands inputs, kernels::Constants constants = {});

// One of many calls of a function, whose operands are each one run of memory in the same order.
struct FlatOperands {
  c10::SmallVector<at::Tensor, 3> inputs;
  kernels::Constants constants{1, 1};
  at::Tensor out;
};

// Whether the inputs are flat, suit the kernel, and can be mapped in any order, even in place.
bool can_map_together(at::ArrayRef<FlatOperands> items);
at::Tensor empty_like_flat(const at::Tensor& model);
void map_each(kernels::Function function, at::ArrayRef<FlatOperands> items);

}  // namespace softnpu::ops
