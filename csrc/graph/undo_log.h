// What the calls of a capture overwrite in earlier tensors, so that its end can put that back.
#pragma once

#include <set>

#include "graph/graph.h"
#include "graph/operators.h"

namespace softnpu::graph {

class UndoLog {
 public:
  // Around one call. `is_earlier` tells the tensors that were not made during the capture.
  void run(const Traits& traits, const Stack& arguments,
           c10::function_ref<bool(const at::Tensor&)> is_earlier, c10::function_ref<void()> call);
  void undo();

  // For a kernel that writes slots: the log that it must tell of each write to `tensor`, if any.
  static UndoLog* listening_to(const at::Tensor& tensor);
  void save_bytes(const c10::Storage& storage, const char* begin, size_t size);
  // For one that writes through addresses: the log of the running call, if that is being captured.
  static UndoLog* listening();
  void save_bytes(std::shared_ptr<void> hold, std::span<const char> bytes);

 private:
  using Geometry = std::tuple<const c10::StorageImpl*, size_t, int64_t, std::vector<int64_t>,
                              std::vector<int64_t>>;

  static Geometry geometry_of(const at::Tensor& tensor);
  bool save_excerpt(Stack arguments);

  std::vector<std::function<void()>> restorers_;
  std::set<Geometry> saved_;                    // as a whole
  std::set<const c10::StorageImpl*> in_slots_;  // of the running call
};

}  // namespace softnpu::graph
