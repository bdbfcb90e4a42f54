// The device's track in a profile. Kineto, which torch.profiler drives, asks for a session when
// device activity is wanted. Only while one runs does an observer watch the dispatcher, so no
// operator holds any profiling code.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

#include <algorithm>
#include <mutex>

#include "compat/kineto.h"
#include "core/call.h"
#include "runtime/device.h"
#include "runtime/stream.h"

namespace softnpu::runtime {
namespace {

using c10::DispatchKey;
using libkineto::ActivityType;

struct Kernel {
  std::string name;
  c10::Stream stream;
  uint64_t host_event;  // Kineto's number for the operator's event on the host's track, or 0
  int64_t start_ns;
  int64_t end_ns;
};

struct Running final : at::ObserverContext {
  explicit Running(Kernel started) : kernel(std::move(started)) {}
  Kernel kernel;
};

// Shared by all sessions, because an observer is a plain function. Only one runs at a time.
struct Log {
  std::mutex mutex;
  std::vector<Kernel> kernels;
};

Log& finished() {
  static auto* log = new Log;
  return *log;
}

thread_local Kernel* running = nullptr;
thread_local uint64_t newest_host_event = 0;

// Nothing if a subclass or a mode takes the call: what that dispatches in turn is observed.
std::optional<c10::DeviceIndex> device_of(core::Values arguments) {
  if (c10::impl::tls_is_dispatch_key_included(DispatchKey::Python) || !is_initialized() ||
      core::is_intercepted(arguments))
    return std::nullopt;
  return existing_index(core::Placement(arguments).of_results());
}

// A composite is no kernel, but its parts are. Collectives report themselves.
bool is_kernel(const c10::OperatorName& name) {
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  if (!op || name.name.find("c10d") != std::string::npos) return false;
  if (const core::Work work = core::effects_of(*op).work; work != core::Work::as_dispatched)
    return work == core::Work::kernel;
  constexpr std::array kKeys{DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1,
                             DispatchKey::SparsePrivateUse1, DispatchKey::CPU};
  return std::ranges::any_of(kKeys, [&](auto key) { return op->hasKernelForDispatchKey(key); });
}

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
  if (running != nullptr) return nullptr;
  const auto device = device_of(call.inputs());
  if (!device) return nullptr;
  const std::string_view name = call.name();
  const auto op = call.operator_name();
  // Work outside any operator, as in a backward node, announces itself with RECORD_FUNCTION.
  if (!(op ? is_kernel(*op) : name.starts_with("npu::"))) return nullptr;

  auto context = std::make_unique<Running>(Kernel{std::string(name.substr(name.find("::") + 2)),
                                                  current_stream(*device), newest_host_event,
                                                  c10::getTime(), 0});
  running = &context->kernel;
  // The operators that a kernel calls, the bridge's CPU ones above all, are part of it.
  at::enableRecordFunction(false);
  return context;
}

void leave(const at::RecordFunction& /*call*/, at::ObserverContext* context) {
  if (context == nullptr) return;
  Kernel& kernel = *std::exchange(running, nullptr);
  kernel.end_ns = c10::getTime();
  at::enableRecordFunction(true);
  const std::scoped_lock lock(finished().mutex);
  finished().kernels.push_back(std::move(kernel));
}

std::optional<at::CallbackHandle> observer;

void stop_observing() {
  if (observer) at::removeCallback(*observer);
  observer.reset();
}

class Session final : public libkineto::IActivityProfilerSession {
 public:
  void start() override {
    stop_observing();  // Kineto may drop a session without stopping it
    observer = at::addGlobalCallback(at::RecordFunctionCallback(enter, leave)
                                         .needsInputs(true)
                                         .scopes({at::RecordScope::FUNCTION}));
  }

  void stop() override {
    stop_observing();
    const std::scoped_lock lock(finished().mutex);
    kernels_ = std::exchange(finished().kernels, {});
  }

  // PyTorch's own observer calls this, before `enter` or after it.
  void pushCorrelationId(uint64_t id) override {
    newest_host_event = id;
    if (running == nullptr) return;
    running->host_event = id;
    running->start_ns = c10::getTime();
  }
  void popCorrelationId() override { newest_host_event = 0; }

  void processTrace(libkineto::ActivityLogger& logger) override {
    processTrace(logger, [](int32_t) { return nullptr; }, 0, 0);
  }

  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find,
                    int64_t start_ns, int64_t /*end_ns*/) override {
    for (const Kernel& kernel : kernels_) {
      if (kernel.start_ns < start_ns) continue;  // another thread's, left from an earlier session
      trace_->emplace_activity(trace_->span, ActivityType::CONCURRENT_KERNEL, kernel.name);
      libkineto::GenericTraceActivity& activity = *trace_->activities.back();
      activity.startTime = kernel.start_ns;
      activity.endTime = kernel.end_ns;
      activity.device = static_cast<uint8_t>(kernel.stream.device_index());
      activity.resource = static_cast<int32_t>(kernel.stream.id());
      activity.id = static_cast<int32_t>(kernel.host_event);
      activity.linked = find(activity.id);
      activity.addMetadata("device", activity.device);
      activity.addMetadata("stream", activity.resource);
      logger.handleGenericActivity(activity);
      streams_[activity.device].insert(activity.resource);
    }
    for (const auto& [device, streams] : streams_) {
      logger.handleDeviceInfo(track(device), start_ns);
      for (const int32_t stream : streams) {
        logger.handleResourceInfo(compat::stream_track(device, stream, c10::str("stream ", stream)),
                                  start_ns);
      }
    }
  }

  // Room for only one device, but without an answer Kineto labels the tracks as GPUs.
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override {
    if (streams_.empty()) return nullptr;
    return std::make_unique<libkineto::DeviceInfo>(track(streams_.begin()->first));
  }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return std::move(trace_); }
  std::vector<std::string> errors() override { return {}; }

 private:
  static libkineto::DeviceInfo track(int32_t device) {
    return {device, /*sortIndex=*/libkineto::kExceedMaxPid + device, "Ascend Hardware",
            c10::str("NPU ", device)};
  }

  std::vector<Kernel> kernels_;
  std::map<int32_t, std::set<int32_t>> streams_;  // by device
  std::unique_ptr<libkineto::CpuTraceBuffer> trace_ = std::make_unique<libkineto::CpuTraceBuffer>();
};

class Profiler final : public libkineto::IActivityProfiler {
 public:
  const std::string& name() const override { return name_; }
  const std::set<ActivityType>& availableActivities() const override { return activities_; }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      const std::set<ActivityType>& wanted, const libkineto::Config& /*config*/) override {
    return wanted.contains(ActivityType::CONCURRENT_KERNEL) ? std::make_unique<Session>() : nullptr;
  }
  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      int64_t /*start_ms*/, int64_t /*duration_ms*/, const std::set<ActivityType>& wanted,
      const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "softnpu";
  std::set<ActivityType> activities_{ActivityType::CONCURRENT_KERNEL};
};

// torch.autograd.profiler does without a session, and records an event around every operator.
class EventTimer final : public torch::profiler::impl::ProfilerStubs {
 public:
  using Mark = torch::profiler::impl::ProfilerVoidEventStub;

  void record(c10::DeviceIndex* device, Mark* event, int64_t* host_ns) const override {
    const int64_t now = c10::getTime();
    if (device != nullptr) *device = current_device();
    if (host_ns != nullptr) *host_ns = now;
    *event = std::make_shared<int64_t>(now);
  }
  // In microseconds.
  float elapsed(const Mark* start, const Mark* end) const override {
    const auto time = [](const Mark* mark) { return *static_cast<int64_t*>(mark->get()); };
    return static_cast<float>(time(end) - time(start)) / 1000;
  }
  bool enabled() const override { return true; }
  void onEachDevice(std::function<void(int)> visit) const override {
    for (int device = 0; device < device_count(); ++device) visit(device);
  }
  void synchronize() const override {}
  // These would feed a vendor's tracing tool.
  void mark(const char* /*name*/) const override {}
  void rangePush(const char* /*name*/) const override {}
  void rangePop() const override {}
};

[[maybe_unused]] const bool profiler_registered = [] {
  libkineto::api().registerProfilerFactory([] { return std::make_unique<Profiler>(); });
  torch::profiler::impl::registerPrivateUse1Methods(new EventTimer);
  return true;
}();

}  // namespace
}  // namespace softnpu::runtime
