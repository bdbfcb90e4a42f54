// One call's tensors as Gloo sees them, and the handle by which the program waits for it.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "distributed/collectives.h"
#include "distributed/queue.h"

namespace softnpu::distributed {

// CPU aliases of device tensors. Only those that are not contiguous are ever copied.
class Buffers {
 public:
  Buffers(at::TensorList tensors, bool written);

  // The flat, contiguous form of each tensor.
  Tensors open();
  // Brings what was written to any copies back to the device tensors.
  void write_back() const;

 private:
  Tensors aliases_;
  Tensors packed_;
};

// Hides autograd, autocast and dispatch modes from the arithmetic on aliases.
struct PlainDispatch {
  c10::impl::ForceDispatchKeyGuard guard{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

class Work : public c10d::Work {
 public:
  // `title` names the call in a profile. The future yields `results`.
  Work(int rank, c10d::OpType type, const char* title, Tensors results);

  ~Work() override;

  // Tells a watcher that this work is now the last on its group's stream.
  void place_on(c10::Stream stream);

  // The job that runs `body`, and then completes this work with its outcome.
  Job job(std::function<void()> body);
  // Completes this work once all of `parts` are complete.
  void follow(const std::vector<c10::intrusive_ptr<Work>>& parts);

  bool isCompleted() override;
  void synchronize() override;
  bool isSuccess() const override { return !future_->hasError(); }
  std::exception_ptr exception() const override { return future_->exception_ptr(); }
  Tensors result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  int sourceRank() const override { return source_; }
  void set_source(int rank) { source_ = rank; }

 private:
  void complete(const std::exception_ptr& error);

  Tensors results_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::atomic<int> source_ = -1;
  std::optional<c10::Stream> stream_;
};

}  // namespace softnpu::distributed
