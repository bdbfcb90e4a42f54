// Layer norm and RMS norm.
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/native_layer_norm_backward_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <torch/library.h>

#include <numeric>

#include "bridge/run_on_host.h"
#include "compat/rms_norm.h"
#include "kernels/rows.h"
#include "ops/shared/tensors.h"
#include "runtime/device.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// An input whose last dimensions, `shape`, are normalised together.
struct Rows {
  const Tensor& input;
  at::IntArrayRef shape;

  bool fits() const {
    return !shape.empty() && input.dim() >= std::ssize(shape) &&
           input.sizes().slice(input.dim() - shape.size()) == shape;
  }

  bool suits_kernel(std::initializer_list<Tensor> parameters) const {
    return is_kernel_dtype(input.scalar_type()) && fits() && input.numel() > 0 &&
           width() <= kernels::kLongestRow && std::ranges::all_of(parameters, [&](const Tensor& p) {
             return !p.defined() ||
                    (p.sizes() == shape && p.device() == input.device() &&
                     (p.scalar_type() == input.scalar_type() || p.scalar_type() == at::kFloat));
           });
  }

  bool suits_backward(const Tensor& grad, const Tensor& scale) const {
    return are_alike(grad, input) && scale.device() == input.device() &&
           is_kernel_dtype(scale.scalar_type()) && scale.numel() * width() == input.numel();
  }

  int64_t width() const { return c10::multiply_integers(shape); }

  Tensor empty_like_input() const {
    return empty_on(input.device(), input.sizes(), input.scalar_type());
  }

  Tensor empty_statistic(at::ScalarType dtype) const {
    at::DimVector sizes(input.sizes());
    std::fill(sizes.end() - shape.size(), sizes.end(), 1);
    return empty_on(input.device(), sizes, dtype);
  }

  // Returns the result, the mean if it centres, and the scale.
  std::tuple<Tensor, Tensor, Tensor> normalize(bool centres, const Tensor& weight,
                                               const Tensor& bias, double eps,
                                               at::ScalarType statistics) const {
    const runtime::DeviceScope scope(input.device());
    const Tensor out = empty_like_input();
    const Tensor mean = centres ? empty_statistic(statistics) : Tensor();
    const Tensor scale = empty_statistic(statistics);
    kernels::normalize({centres, InputRows(input, width()), InputRows(weight, width()),
                        InputRows(bias, width()), output_rows(out, width()), output_rows(mean, 1),
                        output_rows(scale, 1), static_cast<float>(eps)});
    return {out, mean, scale};
  }

  std::tuple<Tensor, Tensor, Tensor> differentiate(bool centres, const Tensor& grad,
                                                   const Tensor& scale, const Tensor& weight,
                                                   const Tensor& bias,
                                                   std::array<bool, 3> wanted) const {
    const runtime::DeviceScope scope(input.device());
    const auto empty_like = [&](const Tensor& model, bool is_wanted) {
      return is_wanted && model.defined()
                 ? empty_on(model.device(), model.sizes(), model.scalar_type())
                 : Tensor();
    };
    const std::array grads{empty_like(input, wanted[0]), empty_like(weight, wanted[1]),
                           empty_like(bias, wanted[2])};
    kernels::normalize_backward({centres, InputRows(input, width()), InputRows(weight, width()),
                                 InputRows(scale, 1), InputRows(grad, width()),
                                 output_rows(grads[0], width()), output_rows(grads[1], width()),
                                 output_rows(grads[2], width())});
    return std::tuple_cat(grads);
  }
};

std::tuple<Tensor, Tensor, Tensor> layer_norm(const Tensor& input, at::IntArrayRef shape,
                                              const OptionalTensor& optional_weight,
                                              const OptionalTensor& optional_bias, double eps) {
  const Rows rows{input, shape};
  const Tensor weight = optional_weight.value_or(Tensor());
  const Tensor bias = optional_bias.value_or(Tensor());
  if (!rows.suits_kernel({weight, bias})) {
    return bridge::run_on_host<at::_ops::native_layer_norm>(input, c10::fromIntArrayRefSlow(shape),
                                                            weight, bias, eps);
  }
  // The statistics have the parameters' dtype, as on the CPU.
  const Tensor& model = weight.defined() ? weight : (bias.defined() ? bias : input);
  return rows.normalize(/*centres=*/true, weight, bias, eps, model.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor> layer_norm_backward(const Tensor& grad, const Tensor& input,
                                                       at::IntArrayRef shape, const Tensor& mean,
                                                       const Tensor& scale,
                                                       const OptionalTensor& optional_weight,
                                                       const OptionalTensor& optional_bias,
                                                       std::array<bool, 3> wanted) {
  const Rows rows{input, shape};
  const Tensor weight = optional_weight.value_or(Tensor());
  const Tensor bias = optional_bias.value_or(Tensor());
  if (!rows.suits_kernel({weight, bias}) || !rows.suits_backward(grad, scale)) {
    return bridge::run_on_host<at::_ops::native_layer_norm_backward>(
        grad, input, c10::fromIntArrayRefSlow(shape), mean, scale, weight, bias, wanted);
  }
  return rows.differentiate(/*centres=*/true, grad, scale, weight, bias, wanted);
}

std::tuple<Tensor, Tensor> rms_norm(const Tensor& input, at::IntArrayRef shape,
                                    const OptionalTensor& optional_weight,
                                    std::optional<double> eps) {
  const Rows rows{input, shape};
  const Tensor weight = optional_weight.value_or(Tensor());
  if (!rows.suits_kernel({weight}))
    return compat::composed_rms_norm(input, shape, optional_weight, eps);
  const auto [out, mean, scale] =
      rows.normalize(/*centres=*/false, weight, {},
                     eps.value_or(std::numeric_limits<float>::epsilon()), at::kFloat);
  return {out, scale};
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& grad, const Tensor& input,
                                             at::IntArrayRef shape, const Tensor& scale,
                                             const OptionalTensor& optional_weight,
                                             std::array<bool, 2> wanted) {
  const Rows rows{input, shape};
  const Tensor weight = optional_weight.value_or(Tensor());
  TORCH_CHECK(rows.fits(), "rms_norm: an input of size ", input.sizes(),
              " does not end in normalized_shape ", shape);
  if (rows.suits_kernel({weight}) && rows.suits_backward(grad, scale)) {
    const auto grads = rows.differentiate(/*centres=*/false, grad, scale, weight, {},
                                          {wanted[0], wanted[1], false});
    return {std::get<0>(grads), std::get<1>(grads)};
  }
  // ATen has no CPU kernel to fall back on.
  at::DimVector dims(shape.size());
  std::iota(dims.begin(), dims.end(), input.dim() - std::ssize(shape));
  const Tensor normal = input * scale;
  const Tensor weighted = weight.defined() ? grad * weight : grad;
  return {
      wanted[0] ? ((weighted - normal * (weighted * normal).mean(dims, /*keepdim=*/true)) * scale)
                      .to(input.scalar_type())
                : Tensor(),
      wanted[1] && weight.defined() ? (grad * normal).sum_to_size(shape).to(weight.scalar_type())
                                    : Tensor()};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("native_layer_norm", TORCH_FN(layer_norm));
  m.impl("native_layer_norm_backward", TORCH_FN(layer_norm_backward));
  if (!compat::kHasFusedRmsNorm) return;
  m.impl("_fused_rms_norm", TORCH_FN(rms_norm));
  m.impl("_fused_rms_norm_backward", TORCH_FN(rms_norm_backward));
}

}  // namespace softnpu::ops::THIS_FILE
