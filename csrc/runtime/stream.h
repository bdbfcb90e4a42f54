// Streams and events. Work runs at once, in program order, which is a legal schedule for any set of
// streams. So a stream is only a name, and an event only a time.
#pragma once

#include <c10/core/Stream.h>

#include <chrono>

namespace softnpu::runtime {

c10::Stream default_stream(c10::DeviceIndex device);
c10::Stream new_stream(c10::DeviceIndex device);

// Each thread has a current stream on each device.
c10::Stream current_stream(c10::DeviceIndex device);
c10::Stream exchange_stream(c10::Stream stream);

struct Event {
  std::chrono::steady_clock::time_point recorded_at;
};

}  // namespace softnpu::runtime
