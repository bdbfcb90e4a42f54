// Views of tensors for the attention kernel.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/attention.h"

namespace softnpu::ops {

// Of a [batch, heads, rows, width] tensor. Absent if undefined.
kernels::Heads input_heads(const at::Tensor& tensor);
kernels::Heads output_heads(const at::Tensor& tensor);

}  // namespace softnpu::ops
