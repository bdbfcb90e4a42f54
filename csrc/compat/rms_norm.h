// From torch 2.9, rms_norm calls aten::_fused_rms_norm, which a device may have a kernel for.
#pragma once

#include <ATen/core/Tensor.h>

#include "compat/version.h"

#if SOFTNPU_TORCH_SINCE(2, 9)
#include <ATen/ops/_fused_rms_norm_compositeimplicitautograd_dispatch.h>
#endif

namespace softnpu::compat {

inline constexpr bool kHasFusedRmsNorm = SOFTNPU_TORCH_SINCE(2, 9);

// Its composition of other operators. Only a torch that has the operator calls this.
template <class... Arguments>
std::tuple<at::Tensor, at::Tensor> composed_rms_norm(
    [[maybe_unused]] const Arguments&... arguments) {
#if SOFTNPU_TORCH_SINCE(2, 9)
  return at::compositeimplicitautograd::_fused_rms_norm(arguments...);
#else
  TORCH_CHECK(false, "aten::_fused_rms_norm needs torch 2.9 or later");
#endif
}

}  // namespace softnpu::compat
