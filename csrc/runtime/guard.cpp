#include "runtime/guard.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include "compat/guard.h"
#include "core/capture.h"
#include "runtime/allocator.h"
#include "runtime/device.h"
#include "runtime/stream.h"
#include "runtime/sync_debug.h"
#include "runtime/watcher.h"

namespace softnpu::runtime {
namespace {

thread_local bool devices_hidden = false;

// Nothing here may call Python: guards run while exceptions unwind.
class Guard final : public compat::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kNpu; }

  c10::DeviceIndex deviceCount() const noexcept override {
    try {
      return devices_hidden ? c10::DeviceIndex{0} : device_count();
    } catch (const std::exception&) {
      return 0;  // the first real use of the device reports the malformed setting
    }
  }

  c10::Device getDevice() const override { return {kNpu, current_device()}; }
  void setDevice(c10::Device device) const override { set_device(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    exchange_device(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kNpu, exchange_device(checked_index(device.index()))};
  }
  void synchronizeDevice(const c10::DeviceIndex device) const override {
    const c10::DeviceIndex index = checked_index(device);
    core::refuse_during_capture("Synchronizing a device");
    wait_for_communication(index);
    notify(&Watcher::device_finished, index);
  }

  c10::Stream getStream(c10::Device device) const override {
    return current_stream(device.index());
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return default_stream(device.index());
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return new_stream(device.index());
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return new_stream(device.index());
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return exchange_stream(stream); }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.id());  // NOLINT(performance-no-int-to-ptr): only a name
  }
  bool queryStream(const c10::Stream& stream) const override {
    notify(&Watcher::stream_finished, stream);
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    core::refuse_during_capture("Synchronizing a stream");
    note_sync();
    notify(&Watcher::stream_finished, stream);
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    notify(&Watcher::kept_for, memory.get(), stream);
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex /*device*/,
              const c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Event;
    static_cast<Event*>(*event)->recorded_at = std::chrono::steady_clock::now();
    notify(&Watcher::recorded, *event, stream);
  }
  void destroyEvent(void* event, const c10::DeviceIndex /*device*/) const noexcept override {
    notify(&Watcher::forgotten, event);
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    notify(&Watcher::awaited, event, stream);
  }
  bool queryEvent(void* event) const override {
    notify(&Watcher::event_finished, event);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    core::refuse_during_capture("Synchronizing an event");
    notify(&Watcher::event_finished, event);
  }
  double elapsedTime(void* start, void* end, const c10::DeviceIndex /*device*/) const override {
    TORCH_CHECK(start != nullptr && end != nullptr,
                "Both events must be recorded before they are timed.");
    const auto elapsed =
        static_cast<Event*>(end)->recorded_at - static_cast<Event*>(start)->recorded_at;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

void start_autograd_engine() {
  devices_hidden = !is_initialized() || !has_ever_allocated();
  const auto reveal = c10::make_scope_exit([] { devices_hidden = false; });
  torch::autograd::Engine::get_default_engine().initialize_device_threads_pool();
}

}  // namespace softnpu::runtime
