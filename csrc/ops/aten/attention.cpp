// scaled_dot_product_attention, through the operator that ATen reserves for other devices.
#include "ops/shared/attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/library.h>

#include <cmath>

#include "ops/shared/tensors.h"
#include "runtime/device.h"
#include "runtime/generator.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using at::Tensor;

bool suits_kernel(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                  bool grouped) {
  for (const Tensor& tensor : {query, key, value}) {
    if (tensor.is_nested() || tensor.dim() != 4 || tensor.sym_numel() == 0 ||
        tensor.sym_size(0) != query.sym_size(0) || tensor.scalar_type() != query.scalar_type() ||
        tensor.device() != query.device()) {
      return false;
    }
  }
  const bool heads_fit =
      grouped ? query.sym_size(1) % key.sym_size(1) == 0 : query.sym_size(1) == key.sym_size(1);
  const bool mask_fits =
      !mask.defined() ||
      (mask.device() == query.device() &&
       at::is_expandable_to(mask.sym_sizes(), {query.sym_size(0), query.sym_size(1),
                                               query.sym_size(2), key.sym_size(2)}));
  return is_kernel_dtype(query.scalar_type()) && heads_fit && mask_fits &&
         key.sym_size(1) == value.sym_size(1) && key.sym_size(2) == value.sym_size(2) &&
         key.sym_size(3) == query.sym_size(3);
}

// ATen's composition serves the rest: float64, broadcast batches, a mask's gradient, transforms.
int64_t choose_backend(const Tensor& query, const Tensor& key, const Tensor& value,
                       const std::optional<Tensor>& mask, double /*dropout*/, bool causal,
                       std::optional<double> /*scale*/, bool grouped) {
  const at::Context& context = at::globalContext();
  const bool allowed = context.userEnabledOverrideableSDP() || context.userEnabledFlashSDP() ||
                       context.userEnabledMemEfficientSDP();
  const Tensor bias = mask.value_or(Tensor());
  const auto is_transformed = [](const Tensor& tensor) {
    constexpr c10::DispatchKeySet kWrappers(
        {c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
    return tensor.defined() &&
           (tensor.key_set().has_any(kWrappers) || tensor._fw_grad(/*level=*/0).defined());
  };
  const bool fused = allowed && !(bias.defined() && (bias.requires_grad() || causal)) &&
                     std::ranges::none_of(std::array{query, key, value, bias}, is_transformed) &&
                     suits_kernel(query, key, value, bias, grouped);
  return static_cast<int64_t>(fused ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

// The kernel's arguments, and what they point to.
class DotProductAttention {
 public:
  DotProductAttention(const Tensor& query, const Tensor& key, const Tensor& value,
                      const Tensor& bias, double dropout, bool causal,
                      std::optional<double> scale) {
    TORCH_CHECK(suits_kernel(query, key, value, bias, /*grouped=*/true) &&
                    (!bias.defined() || is_kernel_dtype(bias.scalar_type())),
                "scaled_dot_product_attention: expected non-empty [batch, heads, length, width] "
                "tensors that fit each other, in one of "
                "Float, Half and BFloat16, but got ",
                query.sizes(), ", ", key.sizes(), " and ", value.sizes(), " in ",
                query.scalar_type());
    TORCH_CHECK(dropout >= 0 && dropout <= 1,
                "dropout probability has to be between 0 and 1, but got ", dropout);
    for (int64_t batch = 0; batch < query.size(0); ++batch)
      sequences_.push_back({batch, {0, query.size(2)}, {0, key.size(2)}});
    kernels::number_weights(sequences_, query.size(1));
    attention.sequences = sequences_;
    attention.heads = query.size(1);
    attention.key_heads = key.size(1);
    attention.query = input_heads(query);
    attention.key = input_heads(key);
    attention.value = input_heads(value);
    if (bias.defined())
      attention.bias.values =
          input_heads(bias.expand({query.size(0), query.size(1), query.size(2), key.size(2)}));
    attention.scale = static_cast<float>(scale.value_or(1 / std::sqrt(query.size(3))));
    if (causal) attention.band.after = 0;
    attention.dropout = static_cast<float>(dropout);
  }

  kernels::Attention attention{};

 private:
  std::vector<kernels::Sequence> sequences_;
};

// With the query's order of dimensions, so that transposing the heads back needs no copy.
Tensor empty_result(const Tensor& query, int64_t width) {
  if (width == query.size(3)) return at::empty_like(query);
  std::array<int64_t, 4> order{0, 1, 2, 3};
  const auto rank = [&](int64_t dim) {
    return query.stride(dim) == 0 ? std::numeric_limits<int64_t>::max() : query.stride(dim);
  };
  std::ranges::stable_sort(order, {}, rank);
  const std::array sizes{query.size(0), query.size(1), query.size(2), width};
  std::array<int64_t, 4> strides{};
  for (int64_t stride = 1; const int64_t dim : order)
    strides[dim] = std::exchange(stride, stride * sizes[dim]);
  return empty_strided_on(query.device(), sizes, strides, query.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor>
forward(const Tensor& query, const Tensor& key, const Tensor& value,
        const std::optional<Tensor>& bias, double dropout, bool causal, bool return_debug_mask,
        std::optional<double> scale) {
  TORCH_CHECK(!return_debug_mask,
              "scaled_dot_product_attention: return_debug_mask is not supported");
  DotProductAttention call(query, key, value, bias.value_or(Tensor()), dropout, causal, scale);
  const Tensor out = empty_result(query, value.size(3));
  const Tensor maximum = empty_on(query.device(), query.sizes().slice(0, 3), at::kFloat);
  const Tensor sum = empty_on(query.device(), maximum.sizes(), at::kFloat);
  const int64_t seed =
      dropout > 0 ? runtime::advance_default_generator(query.device().index()).key() : 0;
  call.attention.out = output_heads(out);
  call.attention.maximum = output_heads(maximum.unsqueeze(3));
  call.attention.sum = output_heads(sum.unsqueeze(3));
  call.attention.seed = seed;
  call.attention.expects_backward =
      c10::GradMode::is_enabled() &&
      (query.requires_grad() || key.requires_grad() || value.requires_grad());
  kernels::attention_forward(call.attention);
  return {out,
          maximum.add_(sum.log_()),
          {},
          {},
          query.size(2),
          key.size(2),
          at::scalar_tensor(seed, at::kLong),
          at::scalar_tensor(0, at::kLong),
          {}};
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes SymInt by value
std::tuple<Tensor, Tensor, Tensor, Tensor> backward(
    const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& bias, std::array<bool, 4> wanted, const Tensor& out, const Tensor& log_sum,
    const Tensor& /*query_offsets*/, const Tensor& /*key_offsets*/, c10::SymInt /*queries*/,
    c10::SymInt /*keys*/, double dropout, bool causal, const Tensor& seed, const Tensor& /*offset*/,
    std::optional<double> scale) {
  if (!grad.defined()) return {};
  TORCH_CHECK(!wanted[3],
              "scaled_dot_product_attention: the fused kernel gives no gradient for the mask");
  DotProductAttention call(query, key, value, bias, dropout, causal, scale);
  check_same_device("scaled_dot_product_attention", query.device(), {grad, out, log_sum});
  const std::array sizes{query.size(0), query.size(1), query.size(2), value.size(3)};
  TORCH_CHECK(grad.sizes() == at::IntArrayRef(sizes) && out.sizes() == grad.sizes() &&
                  log_sum.sizes() == grad.sizes().slice(0, 3) &&
                  grad.scalar_type() == query.scalar_type() &&
                  out.scalar_type() == query.scalar_type() && log_sum.scalar_type() == at::kFloat,
              "scaled_dot_product_attention: the gradient, of size ", grad.sizes(),
              ", and the saved results do not fit the inputs");
  call.attention.out = input_heads(out);
  call.attention.maximum = input_heads(log_sum.unsqueeze(3));
  call.attention.seed = dropout > 0 ? seed.item<int64_t>() : 0;

  const runtime::DeviceScope scope(query.device());
  const std::array grads{at::empty_like(query), at::empty_like(key), at::empty_like(value)};
  kernels::attention_backward({call.attention, input_heads(grad), output_heads(grads[0]),
                               output_heads(grads[1]), output_heads(grads[2])});
  return {grads[0], grads[1], grads[2], {}};
}
// NOLINTEND(performance-unnecessary-value-param)

[[maybe_unused]] const bool registered =
    (at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_backend), true);

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_fused_sdp_choice", choose_backend);
  m.impl("_scaled_dot_product_fused_attention_overrideable", forward);
  m.impl("_scaled_dot_product_fused_attention_overrideable_backward", backward);
}

}  // namespace softnpu::ops::THIS_FILE
