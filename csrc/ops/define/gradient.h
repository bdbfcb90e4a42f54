// The kernel that stands between autograd and a fused operator's body.
#pragma once

#include <torch/library.h>

#include "ops/define/operator.h"

namespace softnpu::ops {

// Records the call, so that the backward pass runs the gradient's formula.
torch::CppFunction autograd_kernel(Gradient gradient);

}  // namespace softnpu::ops
