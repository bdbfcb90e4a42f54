// Copies to and from pinned memory that the host has not waited for.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>

#include "check/races.h"

namespace softnpu::check {

class Transfers {
 public:
  Transfers(Timeline& timeline, Findings& found) : timeline_(timeline), found_(found) {}

  // Needs no lock, so that the host's operators cost little while there are none.
  bool any() const { return any_; }

  // `copy.writes` says whether it writes to `host`, which is contiguous.
  void start(const Action& copy, const Region& host);
  std::optional<Finding> use_on_host(const Access& use);
  // An array over a pending download is no fault if it is still there when the host has waited.
  // Otherwise it can only have been read too early. `base` lives as long as the array.
  void view_on_host(const Access& use, const at::Tensor& base);

  void verify_all();
  void drop_finished();
  void drop_within(const void* data, size_t bytes);

 private:
  struct Array {
    Action made_by;
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> base;
  };

  struct Transfer {
    Action copy;
    Region host;
    Moment moment;
    // Of an upload's source. It shows the writes that no operator made, such as NumPy's.
    std::optional<size_t> digest;
    std::vector<Array> arrays;  // over a download's target
  };

  void verify(Transfer& transfer, bool is_awaited);
  template <class Predicate>
  void drop_if(const Predicate& is_over);

  Timeline& timeline_;
  Findings& found_;
  std::vector<Transfer> pending_;
  std::atomic<bool> any_ = false;
};

}  // namespace softnpu::check
