#include "ops/attention.h"

#include <ATen/CPUGeneratorImpl.h>

#include "ops/tensors.h"
#include "runtime/generator.h"

namespace softnpu::ops {

kernels::Heads input_heads(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {input_matrix(tensor), tensor.stride(0), tensor.stride(1)};
}

kernels::Heads output_heads(const at::Tensor& tensor) {
  return {output_matrix(tensor), tensor.stride(0), tensor.stride(1)};
}

int64_t draw_dropout_seed(c10::Device device) {
  const at::Generator host = runtime::host_generator_for_draw(std::nullopt, device.index());
  return static_cast<int64_t>(host.get<at::CPUGeneratorImpl>()->random64());
}

}  // namespace softnpu::ops
