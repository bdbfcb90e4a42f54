// The clock of DistributedDataParallel's statistics. The host's serves, as work runs at once.
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace softnpu::distributed {
namespace {

using c10d::RegistererTimerRegistry;
using c10d::TimerRegistry;

class Timer : public c10d::Timer {
 public:
  explicit Timer(c10::Device /*device*/) {}

  std::optional<int64_t> measureDifference(Event start, Event end) override {
    const std::optional<int64_t> first = getTimestamp(start);
    const std::optional<int64_t> last = getTimestamp(end);
    if (!first || !last || *last < *first) return std::nullopt;  // not of the same iteration
    return *last - *first;
  }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kPrivateUse1, Timer)

}  // namespace
}  // namespace softnpu::distributed
