#include "distributed/queue.h"

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <omp.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace softnpu::distributed {
namespace {

std::atomic<int> finishing = 0;
std::atomic<pid_t> finishing_process = 0;  // a forked child inherits the count but no thread
std::atomic<bool> exiting = false;

// A second OpenMP team would make libgomp stop spinning in the first.
void forgo_openmp() {
  at::internal::lazy_init_num_threads();
  omp_set_num_threads(1);
}

void run_in_background(Job job) {
  // On the chip a future's callbacks get a stream that has waited. An observer would not know.
  const at::DisableRecordFunctionGuard unobserved;
  job.run();
  finishing_process = getpid();
  ++finishing;
  if (exiting) {
    --finishing;
    for (;;) pause();  // even dropping the job's tensors may enter Python
  }
  job.finish();
  job = {};
  --finishing;
}

}  // namespace

struct Queue::State {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Job> jobs;
  std::thread::id runner;  // of the current job, if there is one
  int draining = 0;
  bool closed = false;

  bool idle() const { return runner == std::thread::id(); }

  template <typename Function>
  void take_turn(std::unique_lock<std::mutex>& lock, const Function& function) {
    runner = std::this_thread::get_id();
    lock.unlock();
    function();
    lock.lock();
    runner = {};
    if (!jobs.empty() || draining > 0) changed.notify_all();
  }

  void serve() {
    forgo_openmp();
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [&] { return jobs.empty() ? closed : idle(); });
      if (jobs.empty()) return;
      Job job = std::exchange(jobs.front(), {});
      jobs.pop_front();
      take_turn(lock, [&] { run_in_background(std::exchange(job, {})); });
    }
  }
};

// The thread is not joined, since a job may need the interpreter lock that the destructor's caller
// holds.
Queue::Queue() : state_(std::make_shared<State>()) { std::thread(&State::serve, state_).detach(); }

Queue::~Queue() {
  const std::scoped_lock lock(state_->mutex);
  state_->closed = true;
  state_->changed.notify_all();
}

void Queue::push(Job job, bool caller_waits) {
  const auto run_here = [&] {
    job.run();
    job.finish();
  };
  std::unique_lock lock(state_->mutex);
  if (state_->runner == std::this_thread::get_id()) {
    // From a future's callback. Had the future been ready, this job would also have come next.
    lock.unlock();
    run_here();
  } else if (caller_waits && state_->idle() && state_->jobs.empty()) {
    state_->take_turn(lock, run_here);
  } else {
    state_->jobs.push_back(std::move(job));
    state_->changed.notify_all();
  }
}

void Queue::drain() {
  std::unique_lock lock(state_->mutex);
  if (state_->runner == std::this_thread::get_id()) return;
  ++state_->draining;
  state_->changed.wait(lock, [&] { return state_->idle() && state_->jobs.empty(); });
  --state_->draining;
}

void run_apart(Job job) {
  std::thread([job = std::move(job)]() mutable {
    forgo_openmp();
    run_in_background(std::exchange(job, {}));
  }).detach();
}

void stop_finishing() {
  exiting = true;
  while (finishing > 0 && finishing_process == getpid())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace softnpu::distributed
