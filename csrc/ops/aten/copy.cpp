// Copies within the device, and between it and others.
#include <ATen/ops/copy_native.h>
#include <ATen/quantized/QTensorImpl.h>
#include <ATen/quantized/Quantizer.h>
#include <torch/library.h>

#include "bridge/alias.h"
#include "bridge/compound.h"
#include "runtime/device.h"

namespace softnpu::ops {
namespace {

at::Tensor seen_from_host(const at::Tensor& tensor, bool written) {
  if (!tensor.is_privateuseone()) return tensor;
  if (bridge::is_compound(tensor)) {
    return bridge::convert_parts(
        tensor, [&](const at::Tensor& part) { return seen_from_host(part, written); });
  }
  return bridge::host_alias(tensor,
                            bridge::host_alias(*tensor.storage().unsafeGetStorageImpl(), written));
}

at::Tensor& copy_(at::Tensor& self, const at::Tensor& source, bool /*non_blocking*/) {
  runtime::initialize();
  if (self.is_same(source)) return self;
  at::Tensor to = seen_from_host(self, /*written=*/true);
  // One storage must stay one, for ATen's check of partial overlap.
  const bool shared =
      source.is_privateuseone() && !source.is_quantized() && source.is_alias_of(self);
  const at::Tensor from =
      shared ? bridge::host_alias(source, to.storage()) : seen_from_host(source, /*written=*/false);
  at::native::copy_(to, from, /*non_blocking=*/false);
  if (self.is_quantized())
    at::get_qtensorimpl(self)->set_quantizer_(at::get_qtensorimpl(to)->quantizer());
  return self;
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  at::Tensor self = target;
  return copy_(self, source, non_blocking);
}

at::Tensor copy_from_and_resize(const at::Tensor& source, const at::Tensor& target) {
  return copy_from(source, target.resize_(source.sizes()), /*non_blocking=*/false);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, QuantizedPrivateUse1, m) { m.impl("copy_", TORCH_FN(copy_)); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("copy_", TORCH_FN(copy_));
  m.impl("_copy_from", TORCH_FN(copy_from));
  m.impl("_copy_from_and_resize", TORCH_FN(copy_from_and_resize));
}

}  // namespace softnpu::ops
