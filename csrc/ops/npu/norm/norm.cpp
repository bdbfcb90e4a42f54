#include "ops/npu/norm/norm.h"

#include <ATen/ops/empty.h>

#include "kernels/rows.h"
#include "ops/define/checks.h"
#include "ops/shared/tensors.h"

namespace softnpu::ops {
namespace {

c10::SymDimVector statistic_shape(const Tensor& input, const Tensor& gamma) {
  c10::SymDimVector shape(input.sym_sizes());
  std::fill(shape.end() - gamma.dim(), shape.end(), 1);
  return shape;
}

}  // namespace

void expect_normalizable(std::string_view name, const Tensor& input, const Tensor& gamma) {
  expect_floating(name, input);
  expect_floating("gamma", gamma);
  TORCH_CHECK(gamma.dim() > 0 && gamma.dim() <= input.dim() &&
                  input.sym_sizes().slice(input.dim() - gamma.dim()) == gamma.sym_sizes(),
              "gamma must have the last dimensions of ", name, ", whose shape is ",
              input.sym_sizes(), ", but has shape ", gamma.sym_sizes());
}

Tensor read_like_gamma(const Arguments& args, std::string_view name) {
  Tensor tensor = args.tensor(name);
  expect_floating(name, tensor);
  expect_shape(name, tensor, args.tensor("gamma").sym_sizes());
  return tensor;
}

Tensor read_statistic(const Arguments& args, std::string_view name, const Tensor& input) {
  Tensor statistic = args.tensor(name);
  expect_floating(name, statistic);
  c10::SymInt rows = 1;
  for (const c10::SymInt& size : statistic_shape(input, args.tensor("gamma"))) rows *= size;
  TORCH_CHECK(statistic.sym_numel() == rows, name, " must have one element for each of ", rows,
              " rows, but has shape ", statistic.sym_sizes());
  return statistic;
}

Tensor empty_shaped_like(const Tensor& model, std::optional<at::ScalarType> dtype) {
  return at::empty_symint(model.sym_sizes(),
                          model.options().dtype(dtype.value_or(model.scalar_type())));
}

Statistics normalize(const Norm& norm) {
  const auto statistic = [&] {
    const c10::SymDimVector shape = statistic_shape(norm.input, norm.gamma);
    Tensor column = at::empty_symint(shape, norm.input.options().dtype(at::kFloat));
    // The mean of no elements.
    if (!column.is_meta() && norm.gamma.numel() == 0) column.fill_(NAN);
    return column;
  };
  Statistics statistics{norm.centres ? statistic() : Tensor(), statistic()};
  if (norm.input.is_meta() || norm.input.numel() == 0) return statistics;

  const int64_t width = norm.gamma.numel();
  kernels::normalize({.centres = norm.centres,
                      .input = InputRows(norm.input, width),
                      .weight = InputRows(norm.gamma, width),
                      .bias = InputRows(norm.beta, width),
                      .out = output_rows(norm.out, width),
                      .mean = output_rows(statistics.mean, 1),
                      .scale = output_rows(statistics.rstd, 1),
                      .epsilon = static_cast<float>(norm.epsilon),
                      .residual = InputRows(norm.residual, width),
                      .sum = output_rows(norm.sum, width),
                      .on_host = norm.input.is_cpu()});
  return statistics;
}

Norm read_add_rms_norm(const Arguments& args) {
  Norm norm{.input = args.tensor("x1"),
            .residual = args.tensor("x2"),
            .gamma = args.tensor("gamma"),
            .epsilon = args.real("epsilon")};
  expect_normalizable("x1", norm.input, norm.gamma);
  expect_alike("x2", norm.residual, norm.input);
  norm.beta = read_like_gamma(args, "beta");
  return norm;
}

NormGradients differentiate(const NormBackward& norm) {
  NormGradients grads{empty_shaped_like(norm.input), empty_shaped_like(norm.gamma, at::kFloat),
                      norm.centres ? empty_shaped_like(norm.gamma, at::kFloat) : Tensor()};
  if (norm.input.is_meta()) return grads;
  if (norm.input.numel() == 0) {
    grads.gamma.zero_();
    if (norm.centres) grads.beta.zero_();
    return grads;
  }

  const int64_t width = norm.gamma.numel();
  kernels::normalize_backward({.centres = norm.centres,
                               .input = InputRows(norm.input, width),
                               .weight = InputRows(norm.gamma, width),
                               .scale = InputRows(norm.rstd, 1),
                               .grad_out = InputRows(norm.grad_out, width),
                               .grad_input = output_rows(grads.input, width),
                               .grad_weight = output_rows(grads.gamma, width),
                               .grad_bias = output_rows(grads.beta, width),
                               .grad_bypass = InputRows(norm.grad_bypass, width),
                               .on_host = norm.input.is_cpu()});
  return grads;
}

}  // namespace softnpu::ops
