// The CPU's dropout kernel takes no generator, so the bridge could not give it the device's.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <torch/library.h>

namespace softnpu::ops::THIS_FILE {
namespace {

std::tuple<at::Tensor, at::Tensor> drop(const at::Tensor& input, double keep,
                                        std::optional<at::Generator> generator) {
  at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(keep, std::move(generator));
  return {input.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

std::tuple<at::Tensor, at::Tensor> native_dropout(const at::Tensor& input, double p,
                                                  std::optional<bool> train) {
  if (!train.value_or(true)) return {input.clone(), at::ones_like(input, at::kBool)};
  TORCH_CHECK(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
  return drop(input, 1 - p, std::nullopt);
}

// Unlike the others, it takes the probability of keeping, and its mask is uint8.
std::tuple<at::Tensor, at::Tensor> fused_dropout(const at::Tensor& input, double keep,
                                                 std::optional<at::Generator> generator) {
  const auto [output, mask] = drop(input, keep, std::move(generator));
  return {output, mask.to(at::kByte)};
}

at::Tensor masked_scale(const at::Tensor& self, const at::Tensor& mask, double scale) {
  return self.mul(mask).mul_(scale);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("native_dropout", TORCH_FN(native_dropout));
  m.impl("_fused_dropout", fused_dropout);
  m.impl("_masked_scale", masked_scale);
}

}  // namespace softnpu::ops::THIS_FILE
