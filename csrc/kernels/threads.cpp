#include "kernels/threads.h"

#include <ATen/Parallel.h>
#include <omp.h>

#include <thread>

namespace softnpu::kernels {

int64_t threads_for(int64_t work, int64_t grain) {
  if (work < 2 * grain || at::in_parallel_region()) return 1;
  return std::min<int64_t>(work / grain, at::get_num_threads());
}

void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(Range)> body) {
  const int64_t shares = threads_for(count, std::max<int64_t>(grain, 1));
  if (shares == 1) {
    if (count > 0) body({0, count});
    return;
  }
  at::parallel_for(0, shares, 1, [&](int64_t first, int64_t last) {
    for (int64_t share = first; share < last; ++share) body(share_of(count, share, shares));
  });
}

void share_tasks(int64_t count, int64_t workers, c10::function_ref<void(int64_t, int64_t)> body) {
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
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

void run_team(int64_t wanted, c10::function_ref<void(const TeamMember&)> body) {
  if (threads_for(wanted, 1) == 1) {
    body({});
    return;
  }
  Barrier barrier;
  // The whole pool starts and the surplus idles: libgomp ends threads when a team shrinks.
#pragma omp parallel
  {
    const TeamMember member{omp_get_thread_num(), std::min<int64_t>(wanted, omp_get_num_threads()),
                            &barrier};
    if (member.index < member.size) body(member);
  }
}

}  // namespace softnpu::kernels
