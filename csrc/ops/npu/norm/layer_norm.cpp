// Layer norm, alone or of a sum, and group norm followed by an activation.
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/native_group_norm.h>
#include <ATen/ops/native_group_norm_backward.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/norm/norm.h"

namespace softnpu::ops::THIS_FILE {
namespace {

// Always a new contiguous tensor.
Tensor copy_as(const Tensor& tensor, at::ScalarType dtype) {
  return empty_shaped_like(tensor, dtype).copy_(tensor);
}

// An optional floating-point argument of the given shape, in fp32.
Tensor read_fp32(const Arguments& args, std::string_view name, c10::SymIntArrayRef shape) {
  const Tensor tensor = args.tensor(name);
  expect_floating(name, tensor);
  expect_shape(name, tensor, shape);
  return tensor.defined() ? tensor.to(at::kFloat).contiguous() : tensor;
}

// alpha * first + second, in fp32. Only DeepNorm has an alpha.
Tensor read_sum(const Arguments& args, std::string_view first, std::string_view second) {
  const Tensor x = args.tensor(first);
  expect_normalizable(first, x, args.tensor("gamma"));
  return read_fp32(args, second, x.sym_sizes()).add(x, args.real("alpha", 1)).contiguous();
}

Norm layer_norm_of(const Tensor& sum, const Arguments& args, at::ScalarType dtype) {
  return {.centres = true,
          .input = sum,
          .gamma = args.tensor("gamma"),
          .beta = read_like_gamma(args, "beta"),
          .epsilon = args.real("epsilon"),
          .out = empty_shaped_like(sum, dtype)};
}

NormGradients differentiate_sum(const Tensor& sum, const Arguments& args, const Tensor& grad) {
  // The kernel computes the mean again.
  read_statistic(args, "mean", sum);
  return differentiate({.centres = true,
                        .input = sum,
                        .gamma = args.tensor("gamma"),
                        .rstd = read_statistic(args, "rstd", sum),
                        .grad_out = grad,
                        .grad_bypass = read_fp32(args, "dsum_opt", sum.sym_sizes())});
}

Results add_layer_norm(const Arguments& args) {
  // Without it the chip leaves the sum unwritten.
  args.accept_hints({"additional_output"});
  const Tensor sum = read_sum(args, "x1", "x2");
  const at::ScalarType dtype =
      c10::promoteTypes(args.tensor("x1").scalar_type(), args.tensor("x2").scalar_type());
  const Norm norm = layer_norm_of(sum, args, dtype);
  const auto [mean, rstd] = normalize(norm);
  return {norm.out, mean, rstd, sum.to(dtype)};
}

Results add_layer_norm_backward(const Arguments& args) {
  const Tensor sum = read_sum(args, "x1", "x2");
  const Tensor grad = args.has("dy_opt") ? read_fp32(args, "dy_opt", sum.sym_sizes())
                                         : empty_shaped_like(sum).zero_();
  const NormGradients grads = differentiate_sum(sum, args, grad);
  return {grads.input.to(args.tensor("x1").scalar_type()),
          copy_as(grads.input, args.tensor("x2").scalar_type()), grads.gamma, grads.beta};
}

// A backward operator's results, in order.
void set_each(Backward& pass, const Names& inputs, const Results& grads) {
  for (size_t i = 0; i < inputs.size(); ++i) pass.set(inputs[i], grads[i]);
}

void add_layer_norm_gradient(Backward& pass) {
  const Arguments& args = pass.arguments();
  set_each(pass, {"x1", "x2", "gamma", "beta"},
           call("npu::npu_add_layer_norm_backward",
                {pass.grad(0), args["x1"], args["x2"], pass.result(2), pass.result(1),
                 args["gamma"], pass.has_grad(3) ? pass.grad(3) : Tensor()}));
}

Results deep_norm(const Arguments& args) {
  const Norm norm = layer_norm_of(read_sum(args, "x", "gx"), args, args.tensor("x").scalar_type());
  const auto [mean, rstd] = normalize(norm);
  return {mean, rstd, norm.out};
}

Results deep_norm_backward(const Arguments& args) {
  const Tensor sum = read_sum(args, "x", "gx");
  const NormGradients grads = differentiate_sum(sum, args, read_fp32(args, "dy", sum.sym_sizes()));
  return {grads.input.mul(args.real("alpha")).to(args.tensor("x").scalar_type()),
          grads.input.to(args.tensor("gx").scalar_type()), grads.beta, grads.gamma};
}

void deep_norm_gradient(Backward& pass) {
  const Arguments& args = pass.arguments();
  set_each(pass, {"x", "gx", "beta", "gamma"},
           call("npu::npu_deep_norm_backward", {pass.grad(2), args["x"], args["gx"], args["gamma"],
                                                pass.result(0), pass.result(1), args["alpha"]}));
}

Results layer_norm_eval(const Arguments& args) {
  const Tensor x = args.tensor("input");
  const std::vector<int64_t> sizes = args.integers("normalized_shape");
  const std::vector<c10::SymInt> shape(sizes.begin(), sizes.end());
  expect_floating("input", x);
  TORCH_CHECK(!shape.empty() && std::ssize(shape) <= x.dim() &&
                  x.sym_sizes().slice(x.dim() - shape.size()).equals(shape),
              "normalized_shape must be the last dimensions of input, whose shape is ",
              x.sym_sizes(), ", but got ", at::IntArrayRef(sizes));
  return {at::layer_norm(x.to(at::kFloat), sizes, read_fp32(args, "weight", shape),
                         read_fp32(args, "bias", shape), args.real("eps"))
              .to(x.scalar_type())};
}

// The arguments of a group norm, in fp32 and as ATen wants them.
struct Groups {
  explicit Groups(const Arguments& args) : input(args.tensor("input")), dtype(input.scalar_type()) {
    expect_floating("input", input);
    expect_dims("input", input, 2, 8);
    const std::string_view name = args.has("group") ? "group" : "num_groups";
    count = args.integer(name);
    batch = input.sym_size(0);
    channels = input.sym_size(1);
    TORCH_CHECK(count > 0 && channels >= count && channels % count == 0, name,
                " must divide the input's ", channels, " channels, but got ", count);
    for (const c10::SymInt& size : input.sym_sizes().slice(2)) positions *= size;
    input = input.to(at::kFloat).contiguous();
    weight = read_fp32(args, "weight", channels);
    bias = read_fp32(args, "bias", channels);
    // ATen's gradient fails for a bias alone.
    if (bias.defined() && !weight.defined()) weight = at::ones_like(bias);
  }

  Tensor input;
  at::ScalarType dtype;
  Tensor weight;
  Tensor bias;
  int64_t count = 0;
  c10::SymInt batch;
  c10::SymInt channels;
  c10::SymInt positions = 1;
};

Results group_norm_swish(const Arguments& args) {
  const Groups groups(args);
  const double steepness = args.real("swish_scale", 1);
  const auto [normal, mean, rstd] = at::native_group_norm_symint(
      groups.input, groups.weight, groups.bias, groups.batch, groups.channels, groups.positions,
      groups.count, args.real("eps", 1e-5));
  const Tensor out =
      steepness == 1 ? at::silu(normal) : normal.mul(normal.mul(steepness).sigmoid());
  return {out.to(groups.dtype), mean.detach().to(groups.dtype), rstd.detach().to(groups.dtype)};
}

Results group_norm_swish_backward(const Arguments& args) {
  // The chip leaves the gradients that are masked out unwritten.
  args.accept_hints({"grad_input_mask"});
  const Groups groups(args);
  const Tensor grad = read_fp32(args, "grad", groups.input.sym_sizes());
  const Tensor mean = read_fp32(args, "mean", {groups.batch, groups.count});
  const Tensor rstd = read_fp32(args, "rstd", {groups.batch, groups.count});
  const c10::SymInt members = groups.channels / groups.count;
  const auto by_group = [&](const Tensor& statistic) {
    return statistic.unsqueeze(2).unsqueeze(3);
  };
  const auto by_channel = [&](const Tensor& parameter) {
    return parameter.view_symint({groups.count, members, 1});
  };
  const Tensor normal =
      groups.input.view_symint({groups.batch, groups.count, members, groups.positions})
          .sub(by_group(mean))
          .mul(by_group(rstd))
          .mul(by_channel(groups.weight))
          .add(by_channel(groups.bias));
  const Tensor grad_normal =
      at::silu_backward(grad, normal.mul(args.real("swish_scale", 1)).reshape_as(grad));
  const auto [input, weight, bias] = at::native_group_norm_backward_symint(
      grad_normal.contiguous(), groups.input, mean, rstd, groups.weight, groups.batch,
      groups.channels, groups.positions, groups.count, {true, true, true});
  return {input.to(groups.dtype), weight.to(args.tensor("weight").scalar_type()),
          bias.to(args.tensor("bias").scalar_type())};
}

const Registration registration{
    {.schema = "npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, "
               "float epsilon=1e-05, bool additional_output=False) "
               "-> (Tensor, Tensor, Tensor, Tensor)",
     .body = add_layer_norm,
     .gradient = {.formula = add_layer_norm_gradient,
                  .inputs = {"x1", "x2", "gamma", "beta"},
                  .saved_inputs = {"x1", "x2", "gamma"},
                  .saved_results = {1, 2},
                  .differentiable_results = {0, 3}},
     .notes = "Always returns the sum"},
    {.schema = "npu_add_layer_norm_backward(Tensor? dy_opt, Tensor x1, Tensor x2, Tensor rstd, "
               "Tensor mean, Tensor gamma, Tensor? dsum_opt) -> (Tensor, Tensor, Tensor, Tensor)",
     .body = add_layer_norm_backward,
     .notes = "Computes the mean again"},
    {.schema = "npu_deep_norm(Tensor x, Tensor gx, Tensor beta, Tensor gamma, float alpha=0.3, "
               "float epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
     .body = deep_norm,
     .gradient = {.formula = deep_norm_gradient,
                  .inputs = {"x", "gx", "beta", "gamma"},
                  .saved_inputs = {"x", "gx", "gamma"},
                  .saved_results = {0, 1},
                  .differentiable_results = {2}}},
    {.schema = "npu_deep_norm_backward(Tensor dy, Tensor x, Tensor gx, Tensor gamma, Tensor mean, "
               "Tensor rstd, float alpha=0.3) -> (Tensor, Tensor, Tensor, Tensor)",
     .body = deep_norm_backward,
     .notes = "Computes the mean again"},
    {.schema = "npu_layer_norm_eval(Tensor input, int[] normalized_shape, Tensor? weight=None, "
               "Tensor? bias=None, float eps=1e-05) -> Tensor",
     .body = layer_norm_eval,
     .composite = true},
    {.schema = "npu_group_norm_silu(Tensor input, Tensor? weight, Tensor? bias, int group, "
               "float eps=0.00001) -> (Tensor, Tensor, Tensor)",
     .body = group_norm_swish,
     .composite = true},
    {.schema = "npu_group_norm_swish(Tensor input, int num_groups, Tensor weight, Tensor bias, "
               "float? eps=1e-5, float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)",
     .body = group_norm_swish,
     .composite = true},
    {.schema = "npu_group_norm_swish_grad(Tensor grad, Tensor input, int num_groups, "
               "Tensor weight, Tensor bias, Tensor mean, Tensor rstd, bool[3] grad_input_mask, "
               "float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)",
     .body = group_norm_swish_backward,
     .notes = "Always returns all three gradients"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
