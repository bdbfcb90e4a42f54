// The interface through which torch.accelerator sees a device's memory. Where a torch lacks one of
// its methods, only torch.npu calls that.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Stream.h>

#include "compat/version.h"

namespace softnpu::compat {

#if SOFTNPU_TORCH_SINCE(2, 9)
using MempoolId = c10::MempoolId_t;
using AllocatorWithStats = c10::DeviceAllocator;
#else
using MempoolId = std::pair<unsigned long long, unsigned long long>;

struct AllocatorWithStats : c10::Allocator {
  virtual bool initialized() = 0;
  virtual void emptyCache(MempoolId pool) = 0;
  virtual void recordStream(const c10::DataPtr& memory, c10::Stream stream) = 0;
  virtual c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) = 0;
  virtual void resetAccumulatedStats(c10::DeviceIndex device) = 0;
  virtual void resetPeakStats(c10::DeviceIndex device) = 0;
};
#endif

struct DeviceAllocator : AllocatorWithStats {
#if !SOFTNPU_TORCH_SINCE(2, 10)
  virtual std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) = 0;
#endif
};

}  // namespace softnpu::compat
