// The order of a group's collectives, which must be the same on every rank.
//
// On the chip a collective's future is ready at once, so a callback runs where it is attached, and
// the collectives that it calls take their turn there. Here a callback has to wait for the data. So
// once a future is handed out, later calls are held back until the callbacks attached before them
// have returned, and what those call goes first.
#pragma once

#include "distributed/work.h"

namespace softnpu::distributed {

// Runs collectives one at a time, like the chip's communication stream.
class Queue {
 public:
  Queue();
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  // A work that is to be pushed here.
  WorkPtr new_work(int rank, Work::Description description);
  // A caller that is going to wait anyway runs `body` itself, if nothing is ahead of it. A callback
  // always waits.
  void push(const WorkPtr& work, std::function<void()> body, bool caller_waits);
  void drain();

 private:
  struct State;
  class Collective;
  std::shared_ptr<State> state_;
};

}  // namespace softnpu::distributed
