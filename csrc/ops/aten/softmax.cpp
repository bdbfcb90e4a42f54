// Softmax and its logarithm. Our kernel takes the last dimension, and the CPU's the others.
#include <ATen/ops/_log_softmax_backward_data_ops.h>
#include <ATen/ops/_log_softmax_ops.h>
#include <ATen/ops/_softmax_backward_data_ops.h>
#include <ATen/ops/_softmax_ops.h>
#include <torch/library.h>

#include "bridge/run_on_host.h"
#include "kernels/rows.h"
#include "ops/shared/tensors.h"

namespace softnpu::ops::THIS_FILE {
namespace {

bool suits_kernel(const at::Tensor& tensor, int64_t dim) {
  return is_kernel_dtype(tensor.scalar_type()) && tensor.dim() > 0 &&
         (dim == -1 || dim == tensor.dim() - 1) && tensor.numel() > 0 &&
         tensor.size(-1) <= kernels::kLongestRow;
}

template <class Op, bool kLogarithm>
at::Tensor forward(const at::Tensor& self, int64_t dim, bool half_to_float) {
  TORCH_CHECK(!half_to_float || at::isReducedFloatingType(self.scalar_type()), Op::name,
              ": half_to_float needs a half-precision input, but got ", self.scalar_type());
  const at::ScalarType dtype = half_to_float ? at::kFloat : self.scalar_type();
  if (!suits_kernel(self, dim)) return bridge::run_on_host<Op>(self.to(dtype), dim, false);
  at::Tensor out = empty_on(self.device(), self.sizes(), dtype);
  const InputRows input(self, self.size(-1));
  kernels::softmax({kLogarithm, input, output_rows(out, self.size(-1))});
  return out;
}

template <class Op, bool kLogarithm>
at::Tensor backward(const at::Tensor& grad, const at::Tensor& out, int64_t dim,
                    at::ScalarType input_dtype) {
  if (!suits_kernel(out, dim) || !are_alike(grad, out) || !is_kernel_dtype(input_dtype)) {
    return bridge::run_on_host<Op>(grad, out, dim, grad.scalar_type()).to(input_dtype);
  }
  const int64_t width = out.size(-1);
  at::Tensor result = empty_on(out.device(), out.sizes(), input_dtype);
  kernels::softmax_backward(
      {kLogarithm, InputRows(out, width), InputRows(grad, width), output_rows(result, width)});
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_softmax", TORCH_FN((forward<at::_ops::_softmax, false>)));
  m.impl("_log_softmax", TORCH_FN((forward<at::_ops::_log_softmax, true>)));
  m.impl("_softmax_backward_data", TORCH_FN((backward<at::_ops::_softmax_backward_data, false>)));
  m.impl("_log_softmax_backward_data",
         TORCH_FN((backward<at::_ops::_log_softmax_backward_data, true>)));
}

}  // namespace softnpu::ops::THIS_FILE
