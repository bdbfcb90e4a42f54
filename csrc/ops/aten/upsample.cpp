#include "kernels/upsample.h"

#include <ATen/ops/upsample_linear1d_backward_ops.h>
#include <ATen/ops/upsample_linear1d_ops.h>
#include <torch/library.h>

#include "bridge/run_on_host.h"
#include "ops/shared/tensors.h"

namespace softnpu::ops::THIS_FILE {
namespace {

void check_sizes(const char* op, at::IntArrayRef input_size, at::IntArrayRef output_size) {
  TORCH_CHECK(input_size.size() == 3 && output_size.size() == 1, op,
              ": expected a 3-D input and one output size, but got an input of size ", input_size,
              " and output size ", output_size);
  TORCH_CHECK(input_size[2] > 0 && output_size[0] > 0, op,
              ": Input and output sizes should be greater than 0, but got input (W: ",
              input_size[2], ") and output (W: ", output_size[0], ")");
}

bool suits_kernel(const at::Tensor& tensor, int64_t input_width, int64_t output_width) {
  return is_kernel_dtype(tensor.scalar_type()) &&
         std::max(input_width, output_width) <= kernels::kMaxResampledWidth;
}

// As PyTorch computes it: a scale factor that was given wins over the ratio of the widths.
float source_step(int64_t input_width, int64_t output_width, bool align_corners,
                  std::optional<double> scale) {
  if (align_corners) {
    return output_width > 1
               ? static_cast<float>(input_width - 1) / static_cast<float>(output_width - 1)
               : 0;
  }
  if (scale && *scale > 0) return static_cast<float>(1 / *scale);
  return static_cast<float>(input_width) / static_cast<float>(output_width);
}

at::Tensor as_rows(const at::Tensor& tensor) {
  return tensor.reshape({tensor.size(0) * tensor.size(1), tensor.size(2)});
}

at::Tensor upsample_linear1d(const at::Tensor& self, at::IntArrayRef output_size,
                             bool align_corners, std::optional<double> scale) {
  check_sizes("upsample_linear1d", self.sizes(), output_size);
  TORCH_CHECK(self.size(1) > 0,
              "upsample_linear1d: Non-empty 3D data tensor expected but got a tensor with sizes ",
              self.sizes());
  if (!suits_kernel(self, self.size(2), output_size[0])) {
    return bridge::run_on_host<at::_ops::upsample_linear1d>(
        self, c10::fromIntArrayRefKnownNonNegative(output_size), align_corners, scale);
  }
  at::Tensor result =
      empty_on(self.device(), {self.size(0), self.size(1), output_size[0]}, self.scalar_type());
  const at::Tensor source = as_rows(self);
  kernels::upsample_linear({input_matrix(source), output_matrix(as_rows(result)),
                            source_step(self.size(2), output_size[0], align_corners, scale),
                            align_corners});
  return result;
}

at::Tensor upsample_linear1d_backward(const at::Tensor& grad, at::IntArrayRef output_size,
                                      at::IntArrayRef input_size, bool align_corners,
                                      std::optional<double> scale) {
  check_sizes("upsample_linear1d_backward", input_size, output_size);
  const std::array expected{input_size[0], input_size[1], output_size[0]};
  TORCH_CHECK(grad.sizes() == at::IntArrayRef(expected),
              "upsample_linear1d_backward: expected a gradient of size ", at::IntArrayRef(expected),
              ", but got ", grad.sizes());
  if (!suits_kernel(grad, input_size[2], output_size[0])) {
    return bridge::run_on_host<at::_ops::upsample_linear1d_backward>(
        grad, c10::fromIntArrayRefKnownNonNegative(output_size),
        c10::fromIntArrayRefKnownNonNegative(input_size), align_corners, scale);
  }
  at::Tensor result = empty_on(grad.device(), input_size, grad.scalar_type());
  const at::Tensor resampled = as_rows(grad);
  kernels::upsample_linear_backward(
      {output_matrix(as_rows(result)), input_matrix(resampled),
       source_step(input_size[2], output_size[0], align_corners, scale), align_corners});
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("upsample_linear1d", TORCH_FN(upsample_linear1d));
  m.impl("upsample_linear1d_backward", TORCH_FN(upsample_linear1d_backward));
}

}  // namespace softnpu::ops::THIS_FILE
