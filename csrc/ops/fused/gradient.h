// The kernels that stand between autograd and a fused operator's body.
#pragma once

#include <torch/library.h>

#include "ops/fused/operator.h"

namespace softnpu::ops {

// Records the call, so that the backward pass runs the gradient's formula.
torch::CppFunction autograd_kernel(Gradient gradient);

// Counts a new version of each argument that the schema marks as written.
torch::CppFunction version_counting_kernel();

}  // namespace softnpu::ops
