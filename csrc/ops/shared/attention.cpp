#include "ops/shared/attention.h"

#include "ops/shared/tensors.h"

namespace softnpu::ops {

kernels::Heads input_heads(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {input_matrix(tensor), tensor.stride(0), tensor.stride(1)};
}

kernels::Heads output_heads(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {output_matrix(tensor), tensor.stride(0), tensor.stride(1)};
}

}  // namespace softnpu::ops
