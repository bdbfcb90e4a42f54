#include "ops/shared/recurrent/checks.h"

#include "ops/shared/tensors.h"

namespace softnpu::ops {
namespace {

void check_direction(const char* op, const Layer& layer,
                     const kernels::DirectionInputs<at::Tensor>& inputs) {
  const auto& model = layer.directions[0];
  const int64_t gates = gate_count(layer.cell);
  TORCH_CHECK(model.hidden_weight.dim() == 2 && model.hidden_weight.size(0) % gates == 0, op,
              ": expected weight_hh to be a matrix with ", gates,
              " * hidden_size rows, but got size ", model.hidden_weight.sizes());
  const int64_t hidden = model.hidden_weight.size(0) / gates;
  const int64_t state = model.projection.defined() ? model.hidden_weight.size(1) : hidden;
  const int64_t batch = layer.offsets[1];
  const at::ScalarType dtype = layer.state_dtype;

  const auto expect = [&](const char* name, const at::Tensor& tensor, at::IntArrayRef sizes,
                          bool is_weight) {
    if (!tensor.defined()) return;
    TORCH_CHECK(tensor.sizes() == sizes, op, ": expected ", name, " of size ", sizes, ", but got ",
                tensor.sizes());
    const bool widened = is_weight && tensor.scalar_type() == at::kFloat && is_kernel_dtype(dtype);
    TORCH_CHECK(tensor.scalar_type() == dtype || widened, op, ": expected ", name,
                " to have the input's dtype ", dtype, ", but got ", tensor.scalar_type(),
                ". Only weights may differ, as Float beside a half-precision input.");
  };
  expect("weight_hh", inputs.hidden_weight, {gates * hidden, state}, true);
  expect("weight_ih", inputs.input_weight, {gates * hidden, layer.sequence.size(1)}, true);
  expect("bias_ih", inputs.input_bias, {gates * hidden}, true);
  expect("bias_hh", inputs.hidden_bias, {gates * hidden}, true);
  expect("weight_hr", inputs.projection, {state, hidden}, true);
  expect("the hidden state", inputs.h0, {batch, state}, false);
  expect("the cell state", inputs.c0, {batch, hidden}, false);
}

}  // namespace

void check_layer(const char* op, const Layer& layer) {
  check_same_device(op, layer.sequence.device(), layer.tensors());
  TORCH_CHECK(at::isFloatingType(layer.state_dtype) || at::isComplexType(layer.state_dtype), op,
              ": expected a floating-point input, but got ", layer.state_dtype);
  for (const auto& direction : layer.directions) check_direction(op, layer, direction);
}

std::vector<int64_t> checked_offsets(const char* op, const at::Tensor& batch_sizes, int64_t rows) {
  TORCH_CHECK(batch_sizes.is_cpu() && batch_sizes.dim() == 1 &&
                  batch_sizes.scalar_type() == at::kLong && batch_sizes.numel() > 0,
              op, ": expected batch_sizes to be a non-empty 1-D int64 tensor on the CPU, but got ",
              batch_sizes.scalar_type(), " of size ", batch_sizes.sizes(), " on ",
              batch_sizes.device());
  const auto sizes = batch_sizes.accessor<const int64_t, 1>();
  std::vector<int64_t> offsets{0};
  for (int64_t t = 0; t < sizes.size(0); ++t) {
    TORCH_CHECK(sizes[t] > 0 && sizes[t] <= (t > 0 ? sizes[t - 1] : rows), op,
                ": batch_sizes must be positive, never grow, and fit the data's ", rows,
                " rows, but step ", t, " has ", sizes[t]);
    offsets.push_back(offsets.back() + sizes[t]);
  }
  TORCH_CHECK(offsets.back() == rows, op, ": batch_sizes add up to ", offsets.back(),
              ", but the data has ", rows, " rows");
  return offsets;
}

}  // namespace softnpu::ops
