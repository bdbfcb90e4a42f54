// Views of tensors for the attention kernel.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/attention.h"

namespace softnpu::ops {

// Of a [batch, heads, rows, width] tensor. Absent if undefined.
kernels::Heads input_heads(const at::Tensor& tensor);
kernels::Heads output_heads(const at::Tensor& tensor);

// A seed for the kernel's dropout, drawn from the device's generator.
int64_t draw_dropout_seed(c10::Device device);

}  // namespace softnpu::ops
