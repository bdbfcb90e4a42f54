// The threads on which communication proceeds while the program computes.
#pragma once

#include <functional>
#include <memory>

namespace softnpu::distributed {

// `finish` announces the outcome of `run`, and may call into Python. Neither throws.
struct Job {
  std::function<void()> run;
  std::function<void()> finish;
};

// Runs jobs one at a time, in the order of their arrival, like the chip's communication stream.
class Queue {
 public:
  Queue();
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  // A caller that is going to wait anyway runs the job itself, if nothing is ahead of it.
  void push(Job job, bool caller_waits);
  void drain();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Runs a job on a thread of its own.
void run_apart(Job job);

// Waits for the jobs that are finishing, and keeps other threads from finishing any more. Python
// ends a thread that enters it during shutdown, which would abort the process.
void stop_finishing();

}  // namespace softnpu::distributed
