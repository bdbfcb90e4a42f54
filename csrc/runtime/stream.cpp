#include "runtime/stream.h"

#include <array>
#include <atomic>
#include <utility>

#include "runtime/device.h"

namespace softnpu::runtime {
namespace {

thread_local std::array<c10::StreamId, kMaxDevices> current_ids{};

c10::Stream stream_of(c10::DeviceIndex device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kNpu, device), id);
}

}  // namespace

c10::Stream default_stream(c10::DeviceIndex device) { return stream_of(checked_index(device), 0); }

c10::Stream new_stream(c10::DeviceIndex device) {
  static std::atomic<c10::StreamId> last_id{0};
  return stream_of(checked_index(device), ++last_id);
}

c10::Stream current_stream(c10::DeviceIndex device) {
  device = checked_index(device);
  return stream_of(device, current_ids[device]);
}

c10::Stream exchange_stream(c10::Stream stream) {
  const c10::DeviceIndex device = checked_index(stream.device_index());
  return stream_of(device, std::exchange(current_ids[device], stream.id()));
}

}  // namespace softnpu::runtime
