// The CPU's convolution, with strides that can be known ahead. The CPU's own depend on the kernel
// that it picks, and so on the sizes and the number of threads.
#include <ATen/ops/_convolution_ops.h>
#include <ATen/ops/convolution_backward_ops.h>
#include <torch/library.h>

#include <span>

#include "bridge/boxed.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using at::MemoryFormat;
using at::Tensor;

// Channels last if either operand is, as on CUDA. patches/fake_tensors.py has the same rule.
MemoryFormat format_of_results(const Tensor& input, const Tensor& weight) {
  // PyTorch takes one dimension for a row of an image, and makes its input contiguous.
  if (weight.dim() == 3) return weight.unsqueeze(2).suggest_memory_format();
  const MemoryFormat format = input.suggest_memory_format();
  return format != MemoryFormat::Contiguous ? format : weight.suggest_memory_format();
}

Tensor in_format(const Tensor& result, MemoryFormat format) {
  if (!result.defined() || result.dim() < 3) return result;
  if (result.dim() > 3 || format == MemoryFormat::Contiguous) return result.contiguous(format);
  return result.unsqueeze(2).contiguous(format).squeeze(2);
}

// The input is argument `kInput`, and the weight follows it.
template <class Op, size_t kInput>
void convolve(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const auto run = bridge::boxed_route(Op::name, Op::overload_name);
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const MemoryFormat format =
      format_of_results(arguments[kInput].toTensor(), arguments[kInput + 1].toTensor());
  run(*stack);
  for (c10::IValue& result : std::span(*stack).last(op.schema().returns().size()))
    result = in_format(result.toTensor(), format);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  namespace aten = at::_ops;
  using torch::CppFunction;
  m.impl("_convolution", CppFunction::makeFromBoxedFunction<convolve<aten::_convolution, 0>>());
  m.impl("convolution_backward",
         CppFunction::makeFromBoxedFunction<convolve<aten::convolution_backward, 1>>());
}

}  // namespace softnpu::ops::THIS_FILE
