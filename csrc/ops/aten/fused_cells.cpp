// The gate passes that accelerators expose as operators of their own. They have no CPU kernels.
// Our cells do not use them; they are here for programs that call them directly.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "ops/shared/tensors.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Checks [batch, count * hidden] gates against a [batch, hidden] state, adds the bias and splits
// them.
std::vector<Tensor> split_gates(const char* op, const Tensor& gates, const OptionalTensor& bias,
                                const Tensor& state, int64_t count) {
  TORCH_CHECK(
      state.dim() == 2 && gates.sizes() == at::IntArrayRef({state.size(0), count * state.size(1)}),
      op, ": expected gates of size [batch, ", count,
      " * hidden] beside a state of size [batch, hidden], but got ", gates.sizes(), " and ",
      state.sizes());
  return (bias && bias->defined() ? widened(gates) + *bias : widened(gates)).tensor_split(count, 1);
}

// The workspace holds the four activated gates.
std::tuple<Tensor, Tensor, Tensor> lstm_gates(const Tensor& input_gates, const Tensor& hidden_gates,
                                              const Tensor& cx, const OptionalTensor& input_bias,
                                              const OptionalTensor& hidden_bias) {
  std::vector<Tensor> gates = split_gates("_thnn_fused_lstm_cell", input_gates, input_bias, cx, 4);
  const std::vector<Tensor> hidden =
      split_gates("_thnn_fused_lstm_cell", hidden_gates, hidden_bias, cx, 4);
  for (size_t i = 0; i < 4; ++i)
    gates[i] = i == 2 ? (gates[i] + hidden[i]).tanh() : (gates[i] + hidden[i]).sigmoid();
  const Tensor cy = gates[1] * cx + gates[0] * gates[2];
  const at::ScalarType dtype = cx.scalar_type();
  return {(gates[3] * cy.tanh()).to(dtype), cy.to(dtype), at::cat(gates, 1).to(dtype)};
}

std::tuple<Tensor, Tensor, Tensor> lstm_gates_backward(const OptionalTensor& grad_hy,
                                                       const OptionalTensor& grad_cy,
                                                       const Tensor& cx, const Tensor& cy,
                                                       const Tensor& workspace, bool has_bias) {
  const std::vector<Tensor> gates =
      split_gates("_thnn_fused_lstm_cell_backward", workspace, {}, cx, 4);
  const auto or_zeros = [&](const OptionalTensor& grad) {
    return widened(grad && grad->defined() ? *grad : at::zeros_like(cx));
  };
  const Tensor grad_h = or_zeros(grad_hy);
  const Tensor squashed = widened(cy).tanh();
  const Tensor grad_c = or_zeros(grad_cy) + at::tanh_backward(grad_h * gates[3], squashed);
  const Tensor grads = at::cat(
      {at::sigmoid_backward(grad_c * gates[2], gates[0]),
       at::sigmoid_backward(grad_c * cx, gates[1]), at::tanh_backward(grad_c * gates[0], gates[2]),
       at::sigmoid_backward(grad_h * squashed, gates[3])},
      1);
  const at::ScalarType dtype = cx.scalar_type();
  return {grads.to(dtype), (grad_c * gates[1]).to(dtype),
          has_bias ? grads.sum(0).to(dtype) : Tensor()};
}

// The workspace holds the reset and update gates, the candidate, the state, and its share of the
// candidate.
std::tuple<Tensor, Tensor> gru_gates(const Tensor& input_gates, const Tensor& hidden_gates,
                                     const Tensor& hx, const OptionalTensor& input_bias,
                                     const OptionalTensor& hidden_bias) {
  const std::vector<Tensor> input =
      split_gates("_thnn_fused_gru_cell", input_gates, input_bias, hx, 3);
  const std::vector<Tensor> hidden =
      split_gates("_thnn_fused_gru_cell", hidden_gates, hidden_bias, hx, 3);
  const Tensor reset = (input[0] + hidden[0]).sigmoid();
  const Tensor update = (input[1] + hidden[1]).sigmoid();
  const Tensor candidate = (input[2] + reset * hidden[2]).tanh();
  return {((hx - candidate) * update + candidate).to(hx.scalar_type()),
          at::cat({reset, update, candidate, widened(hx), hidden[2]}, 1).to(hx.scalar_type())};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_gates_backward(const Tensor& grad_hy,
                                                                      const Tensor& workspace,
                                                                      bool has_bias) {
  const std::vector<Tensor> kept =
      split_gates("_thnn_fused_gru_cell_backward", workspace, {}, grad_hy, 5);
  const Tensor grad_candidate = at::tanh_backward(grad_hy * (1 - kept[1]), kept[2]);
  const Tensor grad_reset = at::sigmoid_backward(grad_candidate * kept[4], kept[0]);
  const Tensor grad_update = at::sigmoid_backward(grad_hy * (kept[3] - kept[2]), kept[1]);
  const Tensor input = at::cat({grad_reset, grad_update, grad_candidate}, 1);
  const Tensor hidden = at::cat({grad_reset, grad_update, grad_candidate * kept[0]}, 1);
  const at::ScalarType dtype = grad_hy.scalar_type();
  const auto bias = [&](const Tensor& grads) {
    return has_bias ? grads.sum(0).to(dtype) : Tensor();
  };
  return {input.to(dtype), hidden.to(dtype), (grad_hy * kept[1]).to(dtype), bias(input),
          bias(hidden)};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_thnn_fused_lstm_cell", lstm_gates);
  m.impl("_thnn_fused_lstm_cell_backward_impl", lstm_gates_backward);
  m.impl("_thnn_fused_gru_cell", gru_gates);
  m.impl("_thnn_fused_gru_cell_backward", gru_gates_backward);
}

}  // namespace softnpu::ops::THIS_FILE
