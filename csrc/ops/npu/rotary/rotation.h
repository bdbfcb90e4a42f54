// The rotation behind every rotary embedding, as operators that autograd and tracing follow.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "kernels/rotary.h"

namespace softnpu::ops {

using kernels::Pairing;

// Floating, with up to 4 dimensions, of which the last is even.
void expect_rotatable(std::string_view name, const at::Tensor& x);
// Floating and as wide as x, and broadcasts to it.
void expect_rotary_table(std::string_view name, const at::Tensor& table, const at::Tensor& x);

// x * cos + turn(x) * sin, or the transpose of that map. It is contiguous, in the dtype of x.
at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                  Pairing pairing, bool transposed = false);

// The gradients of cos and sin, in their shapes and in fp32.
std::array<at::Tensor, 2> rotary_table_gradients(const at::Tensor& grad, const at::Tensor& x,
                                                 const at::Tensor& cos, const at::Tensor& sin,
                                                 Pairing pairing);

}  // namespace softnpu::ops
