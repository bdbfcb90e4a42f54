#include <ATen/ops/hardsigmoid_backward_ops.h>
#include <ATen/ops/hardsigmoid_ops.h>
#include <ATen/ops/leaky_relu_backward_ops.h>
#include <ATen/ops/leaky_relu_ops.h>
#include <torch/library.h>

#include "bridge/run_on_host.h"
#include "ops/pointwise.h"

namespace softnpu::ops {
namespace {

using bridge::run_on_host;
using kernels::Function;

at::Tensor hardsigmoid(const at::Tensor& self) {
  if (!suits_pointwise({self})) return run_on_host<at::_ops::hardsigmoid>(self);
  return map(Function::Hardsigmoid, {self});
}

at::Tensor& hardsigmoid_(at::Tensor& self) {
  if (!suits_pointwise({self})) return run_on_host<at::_ops::hardsigmoid_>(self);
  map_in_place(Function::Hardsigmoid, {self});
  return self;
}

at::Tensor hardsigmoid_backward(const at::Tensor& grad, const at::Tensor& self) {
  if (!suits_pointwise({grad, self}))
    return run_on_host<at::_ops::hardsigmoid_backward>(grad, self);
  return map(Function::HardsigmoidBackward, {grad, self});
}

at::Tensor leaky_relu(const at::Tensor& self, const at::Scalar& slope) {
  if (!suits_pointwise({self})) return run_on_host<at::_ops::leaky_relu>(self, slope);
  return map(Function::LeakyRelu, {self}, {slope.toFloat()});
}

at::Tensor& leaky_relu_(at::Tensor& self, const at::Scalar& slope) {
  if (!suits_pointwise({self})) return run_on_host<at::_ops::leaky_relu_>(self, slope);
  map_in_place(Function::LeakyRelu, {self}, {slope.toFloat()});
  return self;
}

at::Tensor leaky_relu_backward(const at::Tensor& grad, const at::Tensor& self,
                               const at::Scalar& slope, bool self_is_result) {
  // A negative slope loses the input's sign, which the CPU kernel reports.
  if (!suits_pointwise({self, grad}) || (self_is_result && slope.toDouble() < 0)) {
    return run_on_host<at::_ops::leaky_relu_backward>(grad, self, slope, self_is_result);
  }
  return map(Function::LeakyReluBackward, {self, grad}, {slope.toFloat()});
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("hardsigmoid", TORCH_FN(hardsigmoid));
  m.impl("hardsigmoid_", TORCH_FN(hardsigmoid_));
  m.impl("hardsigmoid_backward", TORCH_FN(hardsigmoid_backward));
  m.impl("leaky_relu", TORCH_FN(leaky_relu));
  m.impl("leaky_relu_", TORCH_FN(leaky_relu_));
  m.impl("leaky_relu_backward", TORCH_FN(leaky_relu_backward));
}

}  // namespace softnpu::ops
