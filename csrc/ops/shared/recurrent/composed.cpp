#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>

#include "ops/shared/recurrent/layer.h"

namespace softnpu::ops {
namespace {

using kernels::Cell;
using Inputs = kernels::DirectionInputs<at::Tensor>;

struct State {
  at::Tensor h;
  at::Tensor c;
};

State advance(Cell cell, const Inputs& weights, const at::Tensor& from_input, const State& state) {
  const at::Tensor from_state = at::linear(state.h, weights.hidden_weight, weights.hidden_bias);
  if (cell == Cell::gru) {
    const auto input = from_input.tensor_split(3, 1);
    const auto hidden = from_state.tensor_split(3, 1);
    const at::Tensor reset = (input[0] + hidden[0]).sigmoid();
    const at::Tensor update = (input[1] + hidden[1]).sigmoid();
    const at::Tensor candidate = (input[2] + reset * hidden[2]).tanh();
    return {(state.h - candidate) * update + candidate, {}};
  }
  const at::Tensor sum = from_input + from_state;
  if (cell != Cell::lstm) return {cell == Cell::tanh ? sum.tanh() : sum.relu(), {}};
  const auto gates = sum.tensor_split(4, 1);
  const at::Tensor c = gates[1].sigmoid() * state.c + gates[0].sigmoid() * gates[2].tanh();
  const at::Tensor h = gates[3].sigmoid() * c.tanh();
  return {weights.projection.defined() ? at::linear(h, weights.projection) : h, c};
}

LayerResult compose_direction(const Layer& layer, const Inputs& inputs, bool reverse) {
  const size_t steps = layer.offsets.size() - 1;
  std::vector<int64_t> batch_sizes(steps);
  for (size_t t = 0; t < steps; ++t) batch_sizes[t] = layer.offsets[t + 1] - layer.offsets[t];
  // One split, and not a slice for each step, keeps the backward pass linear in the length.
  const at::Tensor projected = at::linear(layer.sequence, inputs.input_weight, inputs.input_bias);
  const std::vector<at::Tensor> from_input =
      steps == 1 ? std::vector{projected} : projected.split_with_sizes(batch_sizes);

  State state{inputs.h0, inputs.c0};
  std::vector<at::Tensor> outputs(steps);
  for (size_t taken = 0; taken < steps; ++taken) {
    const size_t t = reverse ? steps - 1 - taken : taken;
    const int64_t active = batch_sizes[t];
    const bool all_active = active == batch_sizes[0];
    const auto head = [&](const at::Tensor& all) {
      return all_active || !all.defined() ? all : all.slice(0, 0, active);
    };
    const auto rejoin = [&](const at::Tensor& next, const at::Tensor& all) {
      return all_active || !all.defined() ? next : at::cat({next, all.slice(0, active)});
    };
    const State next = advance(layer.cell, inputs, from_input[t], {head(state.h), head(state.c)});
    outputs[t] = next.h;
    state = {rejoin(next.h, state.h), rejoin(next.c, state.c)};
  }
  return {at::cat(outputs), state.h, state.c};
}

}  // namespace

LayerResult compose_layer(const Layer& stored) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  std::vector<at::Tensor> tensors = stored.tensors();
  for (at::Tensor& tensor : tensors) {
    if (tensor.defined()) tensor = tensor.to(at::toOpMathType(tensor.scalar_type()));
  }
  Layer layer = stored;
  layer.set_tensors(tensors);

  std::vector<LayerResult> directions;
  directions.reserve(layer.directions.size());
  for (const Inputs& inputs : layer.directions)
    directions.push_back(compose_direction(layer, inputs, !directions.empty()));
  const auto join = [&](at::Tensor LayerResult::* part, int64_t dim,
                        std::optional<at::ScalarType> dtype) {
    const at::Tensor& first = directions[0].*part;
    if (!first.defined() || !dtype) return at::Tensor();
    return (directions.size() == 1 ? first : at::cat({first, directions[1].*part}, dim)).to(*dtype);
  };
  return {join(&LayerResult::sequence, 1, layer.sequence_dtype),
          join(&LayerResult::hn, 0, layer.state_dtype),
          join(&LayerResult::cn, 0, layer.state_dtype)};
}

}  // namespace softnpu::ops
