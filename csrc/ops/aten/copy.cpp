// Copies within the device, and between it and others.
#include <ATen/ops/copy_native.h>
#include <ATen/quantized/QTensorImpl.h>
#include <ATen/quantized/Quantizer.h>
#include <torch/library.h>

#include <cstring>

#include "bridge/alias.h"
#include "bridge/compound.h"
#include "ops/shared/tensors.h"
#include "runtime/device.h"
#include "runtime/sync_debug.h"

namespace softnpu::ops::THIS_FILE {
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

// Whether the bytes of one tensor can be copied or converted to the other's in memory order.
bool is_flat_copy(const at::Tensor& to, const at::Tensor& from) {
  const auto is_ordinary = [](const at::Tensor& tensor) {
    return (tensor.is_privateuseone() || tensor.is_cpu()) && !bridge::is_compound(tensor) &&
           !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor();
  };
  const bool converts = is_kernel_dtype(to.scalar_type()) && is_kernel_dtype(from.scalar_type());
  return is_ordinary(to) && is_ordinary(from) && (converts || to.dtype() == from.dtype()) &&
         to.sizes() == from.sizes() && to.strides() == from.strides() &&
         to.is_non_overlapping_and_dense() && !to.is_alias_of(from);
}

void copy_flat(const at::Tensor& to, const at::Tensor& from) {
  constexpr int64_t kThreadGrain = 1 << 15;
  auto* target = static_cast<char*>(output_data(to));
  const auto* source = static_cast<const char*>(input_data(from));
  kernels::parallel_for(to.numel(), kThreadGrain, [&](kernels::Range range) {
    char* target_part = target + range.begin * to.element_size();
    const char* source_part = source + range.begin * from.element_size();
    if (to.dtype() == from.dtype()) {
      std::memmove(target_part, source_part, range.size() * to.element_size());
    } else {
      kernels::convert(
          {{const_cast<char*>(source_part), kernel_dtype(from.scalar_type()), 1, range.size()},
           {target_part, kernel_dtype(to.scalar_type()), 1, range.size()}});
    }
  });
}

at::Tensor& copy_(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  runtime::initialize();
  if (self.is_same(source)) return self;
  if (!non_blocking && (self.is_cpu() || source.is_cpu()) && self.numel() > 0) runtime::note_sync();
  if (is_flat_copy(self, source)) {
    copy_flat(self, source);
    return self;
  }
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

}  // namespace softnpu::ops::THIS_FILE
