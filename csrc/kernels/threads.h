// Ways to share work among the host program's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "kernels/function_ref.h"

namespace softnpu::kernels {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return std::max<int64_t>(end - begin, 0); }
  constexpr Range shifted(int64_t offset) const { return {begin + offset, end + offset}; }
};

// Share `index` of [0, total) cut into `shares`, with every boundary at a multiple of `step`.
constexpr Range share_of(int64_t total, int64_t index, int64_t shares, int64_t step = 1) {
  const int64_t steps = ceil_div(total, step);
  return {std::min(ceil_div(steps * index, shares) * step, total),
          std::min(ceil_div(steps * (index + 1), shares) * step, total)};
}

// How many threads to use so that each gets at least `grain` of `work`. One in a parallel region.
int64_t threads_for(int64_t work, int64_t grain);

// Covers [0, count) with ranges of at least `grain` items.
void parallel_for(int64_t count, int64_t grain, FunctionRef<void(Range)> body);

// Calls body(task, worker) for each task, in order as workers become free. `worker` is below
// `workers`, and no two threads have the same one.
void share_tasks(int64_t count, int64_t workers, FunctionRef<void(int64_t, int64_t)> body);

// Spins, because the steps it separates can be shorter than a microsecond.
class Barrier {
 public:
  void wait(int64_t parties);

 private:
  alignas(64) std::atomic<int64_t> arrived_{0};
  alignas(64) std::atomic<int64_t> round_{0};
};

// One of `size` threads that run at the same time, and so may wait for each other.
struct TeamMember {
  int64_t index = 0;
  int64_t size = 1;
  Barrier* barrier = nullptr;

  void wait_for_team() const {
    if (size > 1) barrier->wait(size);
  }
};

// The team may be smaller than `wanted`. The body must not throw.
void run_team(int64_t wanted, FunctionRef<void(const TeamMember&)> body);

}  // namespace softnpu::kernels
