// One direction of one recurrent layer, with the gates of every step among the results. Weights are
// [inputs, gates * hidden]. nn.LSTM and nn.GRU run on tuned kernels, which keep no such record.
#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"

namespace softnpu::ops::THIS_FILE {
namespace {

// What a step computes, each [batch, hidden] in fp32: the state, and then the gates.
using Step = std::vector<Tensor>;

Tensor read_fp32(const Arguments& args, std::string_view name, c10::SymIntArrayRef shape) {
  const Tensor tensor = args.tensor(name);
  expect_floating(name, tensor);
  expect_shape(name, tensor, shape);
  return tensor.to(at::kFloat);
}

// Given as [batch, hidden] or [1, batch, hidden].
Tensor initial_state(const Arguments& args, std::string_view name, const c10::SymInt& batch) {
  const Tensor state = args.tensor(name);
  expect_dims(name, state, 2, 3);
  if (state.dim() == 2) return read_fp32(args, name, {batch, state.sym_size(-1)});
  return read_fp32(args, name, {1, batch, state.sym_size(-1)}).squeeze(0);
}

Tensor input_of(const Arguments& args, int64_t dims) {
  const Tensor input = args.tensor("input");
  expect_dims("input", input, dims);
  TORCH_CHECK(dims == 2 || input.sym_size(0) > 0, "input must have a step, but has shape ",
              input.sym_sizes());
  return read_fp32(args, "input", input.sym_sizes());
}

void check_single_layer(const Arguments& args) {
  // Dropout acts between layers, and a layer without biases is given zeros.
  args.accept_hints({"has_biases", "dropout", "train"});
  TORCH_CHECK_NOT_IMPLEMENTED(args.integer("num_layers") == 1, "num_layers must be 1, but got ",
                              args.integer("num_layers"));
  for (const char* name : {"bidirectional", "batch_first", "flag_seq"})
    TORCH_CHECK_NOT_IMPLEMENTED(!args.flag(name, false), name, " must be False");
}

// Runs advance(projected[t], the step before) over time. The results are the output, which repeats
// the first state, and then each part of a step, all as [steps, batch, hidden].
Results unroll(const Tensor& projected, Step step, bool reverse, at::ScalarType dtype,
               c10::function_ref<Step(const Tensor&, const Step&)> advance) {
  const size_t states = step.size();
  const std::vector<Tensor> inputs = projected.unbind();
  std::vector<std::vector<Tensor>> parts;
  for (size_t taken = 0; taken < inputs.size(); ++taken) {
    const size_t t = reverse ? inputs.size() - 1 - taken : taken;
    step = advance(inputs[t], step);
    parts.resize(step.size(), inputs);
    for (size_t i = 0; i < step.size(); ++i) parts[i][t] = i < states ? step[i] : step[i].detach();
  }
  Results results{at::stack(parts[0]).to(dtype)};
  for (const std::vector<Tensor>& part : parts) results.emplace_back(at::stack(part).to(dtype));
  return results;
}

Results gru(const Arguments& args) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  check_single_layer(args);
  args.accept_hints({"seq_length"});
  const Tensor x = input_of(args, 3);
  const Tensor h = initial_state(args, "hx", x.sym_size(1));
  const c10::SymInt width = h.sym_size(1) * 3;
  const Tensor input_weight = read_fp32(args, "weight_input", {x.sym_size(2), width});
  const Tensor hidden_weight = read_fp32(args, "weight_hidden", {h.sym_size(1), width});
  const Tensor input_bias = read_fp32(args, "bias_input", {width});
  const Tensor hidden_bias = read_fp32(args, "bias_hidden", {width});
  const auto advance = [&](const Tensor& projected, const Step& before) -> Step {
    const auto input = projected.tensor_split(3, 1);
    const auto hidden = hidden_bias.addmm(before[0], hidden_weight).tensor_split(3, 1);
    const Tensor reset = (input[0] + hidden[0]).sigmoid();
    const Tensor update = (input[1] + hidden[1]).sigmoid();
    const Tensor candidate = (input[2] + reset * hidden[2]).tanh();
    return {(before[0] - candidate) * update + candidate, update, reset, candidate, hidden[2]};
  };
  return unroll(x.matmul(input_weight) + input_bias, {h}, /*reverse=*/false,
                args.tensor("bias_input").scalar_type(), advance);
}

Results unroll_lstm(const Arguments& args, const Tensor& projected, const Tensor& h,
                    const Tensor& hidden_weight) {
  const Tensor c = initial_state(args, "c", h.sym_size(0));
  expect_shape("c", c, h.sym_sizes());
  const auto advance = [&](const Tensor& input, const Step& before) -> Step {
    const auto sums = input.addmm(before[0], hidden_weight).tensor_split(4, 1);
    const Tensor admit = sums[0].sigmoid();
    const Tensor keep = sums[1].sigmoid();
    const Tensor candidate = sums[2].tanh();
    const Tensor emit = sums[3].sigmoid();
    const Tensor cell = keep * before[1] + admit * candidate;
    const Tensor squashed = cell.tanh();
    return {emit * squashed, cell, admit, candidate, keep, emit, squashed};
  };
  return unroll(projected, {h, c}, args.flag("direction", false),
                args.tensor("input").scalar_type(), advance);
}

// `weight` holds the input's rows above the state's.
Results lstm(const Arguments& args) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  check_single_layer(args);
  args.accept_hints({"seq_mask"});
  const Tensor x = input_of(args, 3);
  const Tensor h = initial_state(args, "h", x.sym_size(1));
  const c10::SymInt width = h.sym_size(1) * 4;
  const auto weights = read_fp32(args, "weight", {x.sym_size(2) + h.sym_size(1), width})
                           .split_with_sizes_symint({x.sym_size(2), h.sym_size(1)});
  return unroll_lstm(args, x.matmul(weights[0]) + read_fp32(args, "bias", {width}), h, weights[1]);
}

Results lstm_cell(const Arguments& args) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor x = input_of(args, 2);
  const Tensor h = initial_state(args, "h", x.sym_size(0));
  const c10::SymInt width = h.sym_size(1) * 4;
  Tensor projected = x.mm(read_fp32(args, "w_ih", {x.sym_size(1), width}));
  for (const char* bias : {"b_ih", "b_hh"}) {
    if (args.has(bias)) projected = projected + read_fp32(args, bias, {width});
  }
  Results results =
      unroll_lstm(args, projected.unsqueeze(0), h, read_fp32(args, "w_hh", {h.sym_size(1), width}));
  // The two states alone lose the dimension of steps.
  for (const size_t state : {1, 2}) results[state] = results[state].toTensor().squeeze(0);
  return results;
}

const Registration registration{
    {.schema = "npu_gru(Tensor input, Tensor hx, Tensor weight_input, Tensor weight_hidden, "
               "Tensor bias_input, Tensor bias_hidden, Tensor seq_length, bool has_biases, "
               "int num_layers, float dropout, bool train, bool bidirectional, bool batch_first) "
               "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
     .body = gru,
     .composite = true,
     .host_tensors = {"seq_length"},
     .notes = "One layer. As on the chip, the biases are always added and every sequence runs to "
              "the end. `nn.GRU` is faster"},
    {.schema = "npu_lstm(Tensor input, Tensor weight, Tensor bias, Tensor seq_mask, Tensor h, "
               "Tensor c, bool has_biases, int num_layers, float dropout, bool train, "
               "bool bidirectional, bool batch_first, bool flag_seq, bool direction) "
               "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
     .body = lstm,
     .composite = true,
     .host_tensors = {"seq_mask"},
     .notes = "One layer, with the limits of `npu_gru`. `direction` runs it backward in time"},
    {.schema = "npu_lstm_cell(Tensor input, Tensor w_ih, Tensor w_hh, Tensor h, Tensor c, "
               "Tensor? b_ih=None, Tensor? b_hh=None) "
               "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
     .body = lstm_cell,
     .composite = true,
     .notes = "Weights are `nn.LSTMCell`'s, transposed"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
