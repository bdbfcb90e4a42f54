// Softmax from half precision to fp32, which accelerators have and the CPU lacks.
#include <ATen/ops/_log_softmax_backward_data_ops.h>
#include <ATen/ops/_log_softmax_ops.h>
#include <ATen/ops/_softmax_backward_data_ops.h>
#include <ATen/ops/_softmax_ops.h>
#include <torch/library.h>

#include "bridge/run_on_host.h"

namespace softnpu::ops {
namespace {

template <class Op>
at::Tensor forward(const at::Tensor& self, int64_t dim, bool half_to_float) {
  TORCH_CHECK(!half_to_float || at::isReducedFloatingType(self.scalar_type()), Op::name,
              ": half_to_float needs a half-precision input, but got ", self.scalar_type());
  return bridge::run_on_host<Op>(half_to_float ? self.to(at::kFloat) : self, dim, false);
}

template <class Op>
at::Tensor backward(const at::Tensor& grad, const at::Tensor& output, int64_t dim,
                    at::ScalarType input_dtype) {
  return bridge::run_on_host<Op>(grad, output, dim, grad.scalar_type()).to(input_dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_softmax", TORCH_FN(forward<at::_ops::_softmax>));
  m.impl("_log_softmax", TORCH_FN(forward<at::_ops::_log_softmax>));
  m.impl("_softmax_backward_data", TORCH_FN(backward<at::_ops::_softmax_backward_data>));
  m.impl("_log_softmax_backward_data", TORCH_FN(backward<at::_ops::_log_softmax_backward_data>));
}

}  // namespace softnpu::ops
