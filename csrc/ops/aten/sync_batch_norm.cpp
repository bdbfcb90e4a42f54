// The steps of SyncBatchNorm, which has no CPU kernels. Statistics are fp32 or wider.
#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/var_mean.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "ops/shared/tensors.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }
// The input's channels, and how to line a value for each of them up with it.
class Channels {
 public:
  Channels(const char* op, const Tensor& input) : op_(op) {
    TORCH_CHECK(input.dim() >= 2 && input.is_floating_point(), op,
                ": expected a floating-point input of size [batch, channels, ...], but got ",
                input.scalar_type(), " of size ", input.sizes());
    shape_.assign(input.dim(), 1);
    shape_[1] = input.size(1);
    for (int64_t dim = 0; dim < input.dim(); ++dim) {
      if (dim != 1) others_.push_back(dim);
    }
  }

  Tensor spread(const Tensor& values) const {
    TORCH_CHECK(values.numel() == shape_[1], op_, ": expected ", shape_[1],
                " values, one for each channel, but got size ", values.sizes());
    return widened(values).reshape(shape_);
  }

  at::IntArrayRef other_dims() const { return others_; }

 private:
  const char* op_;
  at::DimVector shape_;
  at::DimVector others_;
};

std::tuple<Tensor, Tensor> stats(const Tensor& input, double eps) {
  const auto [variance, mean] = at::var_mean(
      widened(input), Channels("batch_norm_stats", input).other_dims(), /*unbiased=*/false);
  return {mean, (variance + eps).rsqrt()};
}

// `means` and `invstds` are [ranks, channels], and `counts` is [ranks].
std::tuple<Tensor, Tensor> gather_stats_with_counts(const Tensor& /*input*/, const Tensor& means,
                                                    const Tensor& invstds,
                                                    const OptionalTensor& running_mean,
                                                    const OptionalTensor& running_var,
                                                    double momentum, double eps,
                                                    const Tensor& counts) {
  TORCH_CHECK(
      means.dim() == 2 && invstds.sizes() == means.sizes() && counts.numel() == means.size(0),
      "batch_norm_gather_stats: expected mean and invstd of size [ranks, channels] and a count for "
      "each rank, but got ",
      means.sizes(), ", ", invstds.sizes(), " and ", counts.sizes());
  const Tensor rank_means = widened(means);
  const Tensor weights = counts.to(rank_means.scalar_type()).reshape({-1, 1});
  const Tensor total = weights.sum();
  // A rank without samples may report anything.
  const auto weighted_sum = [&](const Tensor& values) {
    return at::where(weights > 0, values * weights, 0).sum(0);
  };
  const Tensor mean = weighted_sum(rank_means) / total;
  const Tensor squares =
      weighted_sum(widened(invstds).pow(-2) - eps + (rank_means - mean).square());

  const auto update = [&](const OptionalTensor& running, const Tensor& value) {
    if (is_given(running)) running->copy_(widened(*running) * (1 - momentum) + value * momentum);
  };
  update(running_mean, mean);
  update(running_var, squares / (total - 1));
  return {mean, (squares / total + eps).rsqrt()};
}

std::tuple<Tensor, Tensor> gather_stats(const Tensor& input, const Tensor& means,
                                        const Tensor& invstds, const OptionalTensor& running_mean,
                                        const OptionalTensor& running_var, double momentum,
                                        double eps, int64_t count) {
  const Tensor counts = at::full({means.size(0)}, count, means.options().dtype(at::kLong));
  return gather_stats_with_counts(input, means, invstds, running_mean, running_var, momentum, eps,
                                  counts);
}

// `invstd` already includes eps.
Tensor normalize(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                 const Tensor& mean, const Tensor& invstd, double /*eps*/) {
  const Channels channels("batch_norm_elemt", input);
  Tensor result = (widened(input) - channels.spread(mean)).mul_(channels.spread(invstd));
  if (is_given(weight)) result.mul_(channels.spread(*weight));
  if (is_given(bias)) result.add_(channels.spread(*bias));
  return result.to(input.scalar_type());
}

Tensor& normalize_out(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                      const Tensor& mean, const Tensor& invstd, double eps, Tensor& out) {
  return copy_into(out, normalize(input, weight, bias, mean, invstd, eps));
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward_reduce(const Tensor& grad, const Tensor& input,
                                                           const Tensor& mean, const Tensor& invstd,
                                                           const OptionalTensor& weight,
                                                           bool for_input, bool for_weight,
                                                           bool for_bias) {
  const Channels channels("batch_norm_backward_reduce", input);
  const Tensor wide_grad = widened(grad);
  const Tensor sum = wide_grad.sum(channels.other_dims());
  const Tensor centred_sum =
      ((widened(input) - channels.spread(mean)) * wide_grad).sum(channels.other_dims());
  const at::ScalarType dtype = is_given(weight) ? weight->scalar_type() : sum.scalar_type();
  return {for_input ? sum : Tensor(), for_input ? centred_sum : Tensor(),
          for_weight ? (centred_sum * invstd).to(dtype) : Tensor(),
          for_bias ? sum.to(dtype, /*non_blocking=*/false, /*copy=*/true) : Tensor()};
}

Tensor backward_input(const Tensor& grad, const Tensor& input, const Tensor& mean,
                      const Tensor& invstd, const OptionalTensor& weight, const Tensor& sum,
                      const Tensor& centred_sum, const Tensor& counts) {
  const Channels channels("batch_norm_backward_elemt", input);
  const Tensor total = counts.sum();
  const Tensor scale = channels.spread(invstd);
  const Tensor slope = channels.spread(centred_sum) / total * scale * scale;
  Tensor result = widened(grad) - channels.spread(sum) / total -
                  (widened(input) - channels.spread(mean)) * slope;
  return result.mul_(is_given(weight) ? scale * channels.spread(*weight) : scale)
      .to(input.scalar_type());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("batch_norm_stats", stats);
  m.impl("batch_norm_gather_stats", gather_stats);
  m.impl("batch_norm_gather_stats_with_counts", gather_stats_with_counts);
  m.impl("batch_norm_elemt", normalize);
  m.impl("batch_norm_elemt.out", normalize_out);
  m.impl("batch_norm_backward_reduce", backward_reduce);
  m.impl("batch_norm_backward_elemt", backward_input);
}

}  // namespace softnpu::ops::THIS_FILE
