#include "distributed/background.h"

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <omp.h>
#include <unistd.h>

#include <atomic>
#include <limits>
#include <thread>
#include <utility>

namespace softnpu::distributed {
namespace {

constexpr int kExiting = std::numeric_limits<int>::min();

std::atomic<int> finishing = 0;            // negative once the process exits
std::atomic<pid_t> finishing_process = 0;  // a forked child inherits the count but no thread

}  // namespace

void start_thread(std::function<void()> body) {
  std::thread([body = std::move(body)] {
    // A second OpenMP team would make libgomp stop spinning in the first.
    at::internal::lazy_init_num_threads();
    omp_set_num_threads(1);
    // On the chip a future's callbacks get a stream that has waited. An observer would not know.
    const at::DisableRecordFunctionGuard unobserved;
    body();
  }).detach();
}

void run_in_background(Job job) {
  if (job.run) job.run();
  finishing_process = getpid();
  if (finishing++ < 0) {
    for (;;) pause();  // even dropping the job's tensors may enter Python
  }
  job.run = {};  // whoever is woken expects that memory to be free
  if (job.finish) job.finish();
  job = {};
  --finishing;
}

void run_apart(Job job) {
  start_thread([job = std::make_shared<Job>(std::move(job))] {
    run_in_background(std::exchange(*job, {}));
  });
}

void stop_finishing() {
  for (int none = 0; !finishing.compare_exchange_strong(none, kExiting); none = 0) {
    if (none < 0 || finishing_process != getpid()) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace softnpu::distributed
