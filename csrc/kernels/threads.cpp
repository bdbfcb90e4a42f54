#include "kernels/threads.h"

#include <thread>

#include "kernels/arch/arch.h"
#include "kernels/host.h"

namespace softnpu::kernels {

int64_t threads_for(int64_t work, int64_t grain) {
  return work < 2 * grain ? 1 : std::min(work / grain, host::available_threads());
}

void parallel_for(int64_t count, int64_t grain, FunctionRef<void(Range)> body) {
  const int64_t shares = threads_for(count, std::max<int64_t>(grain, 1));
  if (shares == 1) {
    if (count > 0) body({0, count});
    return;
  }
  host::run_shares(shares, [&](int64_t share) { body(share_of(count, share, shares)); });
}

void share_tasks(int64_t count, int64_t workers, FunctionRef<void(int64_t, int64_t)> body) {
  std::atomic<int64_t> next{0};
  parallel_for(std::min(count, workers), 1, [&](Range own) {
    for (int64_t task = next++; task < count; task = next++) body(task, own.begin);
  });
}

void Barrier::wait(int64_t parties) {
  // Past a few microseconds the partner has probably lost its core, and may need this one.
  constexpr int kSpinsBeforeYielding = 256;
  const int64_t round = round_.load(std::memory_order_relaxed);
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == parties) {
    arrived_.store(0, std::memory_order_relaxed);
    round_.store(round + 1, std::memory_order_release);
    return;
  }
  for (int64_t spins = 0; round_.load(std::memory_order_acquire) == round; ++spins) {
    if (spins >= kSpinsBeforeYielding) std::this_thread::yield();
    arch::pause_spinning();
  }
}

void run_team(int64_t wanted, FunctionRef<void(const TeamMember&)> body) {
  if (threads_for(wanted, 1) == 1) {
    body({});
    return;
  }
  Barrier barrier;
  // The whole pool starts and the surplus idles: libgomp ends threads when a team shrinks.
  host::run_on_every_thread([&](int64_t index, int64_t threads) {
    const TeamMember member{index, std::min(wanted, threads), &barrier};
    if (member.index < member.size) body(member);
  });
}

}  // namespace softnpu::kernels
