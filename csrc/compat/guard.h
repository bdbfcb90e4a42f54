#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "compat/version.h"

namespace softnpu::compat {

struct DeviceGuardImplInterface : c10::impl::DeviceGuardImplInterface {
#if SOFTNPU_TORCH_SINCE(2, 10)
  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override { return {}; }
#endif
#if !SOFTNPU_TORCH_SINCE(2, 12)
  virtual void* getStreamNativeHandle(c10::Stream stream) const = 0;
#endif
};

}  // namespace softnpu::compat
