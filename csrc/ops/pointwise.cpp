#include "ops/pointwise.h"

#include <ATen/TensorIterator.h>

#include <algorithm>

#include "ops/tensors.h"

namespace softnpu::ops {
namespace {

using kernels::Matrix;
using kernels::Pointwise;
using kernels::Range;

constexpr int64_t kThreadGrain = 1 << 14;
// With its inputs, a result of this size overflows a common L3 cache.
constexpr size_t kStreamedBytes = 12 << 20;

// Whether each operand is one run of memory, in the same order.
bool are_flat(Operands operands) {
  const at::Tensor& first = *operands.begin();
  return first.is_non_overlapping_and_dense() &&
         std::ranges::all_of(operands, [&](const at::Tensor& operand) {
           return operand.sizes() == first.sizes() && operand.strides() == first.strides();
         });
}

void map_flat(Pointwise call, const at::Tensor& out, Operands inputs) {
  const int64_t count = out.numel();
  call.out = {out.mutable_data_ptr(), kernel_dtype(out.scalar_type()), 1, count};
  std::ranges::transform(inputs, call.inputs.begin(), [&](const at::Tensor& input) {
    return Matrix{const_cast<void*>(input.const_data_ptr()), call.out.dtype, 1, count};
  });
  call.streams = out.nbytes() >= kStreamedBytes && !out.is_same(*inputs.begin());
  // Threads meet at multiples of 64 elements, so that they share no cache line.
  kernels::parallel_for(kernels::ceil_div(count, 64), kThreadGrain / 64, [&](Range lines) {
    const Range range{lines.begin * 64, std::min(lines.end * 64, count)};
    Pointwise part = call;
    part.out = call.out.col_range(range);
    for (Matrix& input : part.inputs) input = input.col_range(range);
    kernels::pointwise(part);
  });
}

// `out` is undefined to have one made.
at::Tensor map_strided(const Pointwise& call, const at::Tensor& out, Operands inputs) {
  at::TensorIteratorConfig config;
  config.add_output(out).resize_outputs(!out.defined());
  for (const at::Tensor& input : inputs) config.add_const_input(input);
  at::TensorIterator iterator = config.build();

  const kernels::Dtype dtype = kernel_dtype(iterator.dtype());
  const int count = iterator.ntensors();
  const auto map_block = [&](char** data, const int64_t* byte_strides, int64_t cols, int64_t rows) {
    Pointwise block = call;
    for (int i = 0; i < count; ++i) {
      (i == 0 ? block.out : block.inputs[i - 1]) = {data[i],
                                                    dtype,
                                                    rows,
                                                    cols,
                                                    byte_strides[count + i] / size_of(dtype),
                                                    byte_strides[i] / size_of(dtype)};
    }
    kernels::pointwise(block);
  };
  iterator.for_each(at::TensorIteratorBase::loop2d_t(map_block), kThreadGrain);
  return iterator.output();
}

}  // namespace

bool suits_pointwise(Operands operands) {
  const at::Tensor& first = *operands.begin();
  return is_kernel_dtype(first.scalar_type()) &&
         std::ranges::all_of(operands, [&](const at::Tensor& operand) {
           return operand.scalar_type() == first.scalar_type() &&
                  operand.device() == first.device();
         });
}

at::Tensor map(kernels::Function function, Operands inputs, kernels::Constants constants) {
  const Pointwise call{function, constants, {}, {}};
  if (!are_flat(inputs)) return map_strided(call, {}, inputs);
  // The same choice of strides as TensorIterator's.
  const at::Tensor& first = *inputs.begin();
  const bool channels_last =
      !first.is_contiguous() && first.is_contiguous(at::MemoryFormat::ChannelsLast);
  at::Tensor out =
      first.is_contiguous() || channels_last
          ? empty_on(first.device(), first.sizes(), first.scalar_type(),
                     channels_last ? std::optional(at::MemoryFormat::ChannelsLast) : std::nullopt)
          : empty_strided_on(first.device(), first.sizes(), first.strides(), first.scalar_type());
  map_flat(call, out, inputs);
  return out;
}

void map_in_place(kernels::Function function, Operands inputs, kernels::Constants constants) {
  const Pointwise call{function, constants, {}, {}};
  const at::Tensor& self = *inputs.begin();
  // TensorIterator decides whether an overlap is allowed.
  const bool may_overlap =
      std::any_of(inputs.begin() + 1, inputs.end(),
                  [&](const at::Tensor& input) { return input.is_alias_of(self); });
  if (are_flat(inputs) && !may_overlap) {
    map_flat(call, self, inputs);
  } else {
    map_strided(call, self, inputs);
  }
}

}  // namespace softnpu::ops
