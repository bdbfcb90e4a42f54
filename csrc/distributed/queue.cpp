#include "distributed/queue.h"

#include <condition_variable>
#include <list>
#include <map>
#include <set>

namespace softnpu::distributed {

using c10::ivalue::Future;

struct Queue::State : std::enable_shared_from_this<State> {
  struct Entry {
    const Work* work = nullptr;  // null for an entry that only keeps a place
    Job job;
    std::set<const Work*> held_by;  // the works whose callbacks come first
  };
  using Lock = std::unique_lock<std::mutex>;

  std::mutex mutex;
  std::condition_variable changed;
  std::list<Entry> entries;
  // The futures that were handed out, until their callbacks have returned.
  std::map<const Work*, c10::intrusive_ptr<Future>> taken;
  bool is_busy = false;
  bool is_closed = false;
  int draining = 0;

  bool is_empty() const { return !is_busy && entries.empty() && taken.empty(); }

  auto first_held_by(const Work* source) {
    return std::ranges::find_if(entries,
                                [&](const Entry& entry) { return entry.held_by.contains(source); });
  }

  // Callbacks run in the order of their attachment. So one of our own on each future tells when
  // those that came before this entry have returned.
  void append(Lock& lock, Entry entry) {
    const auto earlier = taken;
    for (const auto& [source, future] : earlier) entry.held_by.insert(source);
    entries.push_back(std::move(entry));
    changed.notify_all();
    lock.unlock();
    for (const auto& [source, future] : earlier) {
      future->addCallback(
          [self = shared_from_this(), source = source](Future& /*future*/) {
            // A future that is ready calls this at once, while its other callbacks may still run.
            if (Work::calling_back() == source) self->release_next(source);
          },
          /*uses_future=*/false);
    }
  }

  void release_next(const Work* source) {
    const Lock lock(mutex);
    if (const auto next = first_held_by(source); next != entries.end()) next->held_by.erase(source);
    changed.notify_all();
  }

  void release_all(const Work* source) {
    const Lock lock(mutex);
    taken.erase(source);
    for (Entry& entry : entries) entry.held_by.erase(source);
    changed.notify_all();
  }

  template <typename Function>
  void take_turn(Lock& lock, const Function& function) {
    is_busy = true;
    lock.unlock();
    function();
    lock.lock();
    is_busy = false;
    if (!entries.empty() || draining > 0) changed.notify_all();
  }

  void serve() {
    Lock lock(mutex);
    for (;;) {
      changed.wait(lock, [&] {
        return entries.empty() ? is_closed : !is_busy && entries.front().held_by.empty();
      });
      if (entries.empty()) return;
      Job job = std::exchange(entries.front().job, {});
      entries.pop_front();
      take_turn(lock, [&] { run_in_background(std::exchange(job, {})); });
    }
  }
};

class Queue::Collective final : public Work {
 public:
  Collective(int rank, Description description, std::shared_ptr<State> queue)
      : Work(rank, std::move(description)), queue_(std::move(queue)) {}

  bool follows_this_callback() const override {
    if (calling_back() == nullptr) return false;
    const State::Lock lock(queue_->mutex);
    return std::any_of(queue_->first_held_by(calling_back()), queue_->entries.end(),
                       [&](const State::Entry& entry) { return entry.work == this; });
  }

  bool wait(Timeout timeout) override {
    if (follows_this_callback()) queue_->release_all(calling_back());
    return Work::wait(timeout);
  }

 private:
  void future_taken() override {
    State::Lock lock(queue_->mutex);
    // The place between what earlier callbacks call and what this future's do.
    queue_->append(lock, {});
    lock.lock();
    queue_->taken.emplace(this, c10::intrusive_ptr<Future>::reclaim_copy(&future()));
  }

  void callbacks_returned() override { queue_->release_all(this); }

  std::shared_ptr<State> queue_;
};

Queue::Queue() : state_(std::make_shared<State>()) {
  start_thread([state = state_] { state->serve(); });
}

Queue::~Queue() {
  const State::Lock lock(state_->mutex);
  state_->is_closed = true;
  state_->changed.notify_all();
}

WorkPtr Queue::new_work(int rank, Work::Description description) {
  return c10::make_intrusive<Collective>(rank, std::move(description), state_);
}

void Queue::push(const WorkPtr& work, std::function<void()> body, bool caller_waits) {
  Job job = work->job(std::move(body));
  State::Lock lock(state_->mutex);
  if (state_->taken.contains(Work::calling_back())) {
    state_->entries.insert(state_->first_held_by(Work::calling_back()),
                           {work.get(), std::exchange(job, {})});
    state_->changed.notify_all();
    lock.unlock();
    // Then the callbacks that it attaches in turn run at once, on this thread.
    work->await_end(kNoTimeout);
  } else if (caller_waits && state_->is_empty()) {
    state_->take_turn(lock, job.run);
    lock.unlock();
    job.finish();
  } else {
    state_->append(lock, {work.get(), std::exchange(job, {})});
  }
}

void Queue::drain() {
  State::Lock lock(state_->mutex);
  if (state_->taken.contains(Work::calling_back())) return;
  ++state_->draining;
  state_->changed.wait(lock, [&] { return state_->is_empty(); });
  --state_->draining;
}

}  // namespace softnpu::distributed
