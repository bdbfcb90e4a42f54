// What a capture must know about an operator's call, and which calls break it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "graph/graph.h"

namespace softnpu::graph {

// How much of a written argument a call may change.
enum class Writes : uint8_t {
  whole,
  by_index,  // the part of the first that its indices choose
  slots,     // what it tells the undo log of
  unknown,   // or of any other: another library's schemas often hide their writes
};

// Says that this overload's schema shows all that it writes.
void declare_writes(const std::string& name, bool writes_slots);

struct Traits {
  bool may_write() const { return !written.empty(); }

  Writes writes = Writes::whole;
  std::vector<size_t> written;      // the arguments that it may change
  bool only_allocates = false;      // as `empty` does
  bool shares_host_memory = false;  // a copy that reads or writes host memory at each replay
};

// The npu that a value names, or that one of its tensors is on.
std::optional<c10::Device> device_in(const c10::IValue& value);

// False for the host's work, for changes of metadata, and for an operator that only calls others,
// as one in Python does.
bool is_device_work(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

// Throws if the host would have to wait for the call's data.
Traits checked_traits(const c10::OperatorHandle& op, const Values& arguments);

void check_dense(std::string_view op, const at::Tensor& tensor);

}  // namespace softnpu::graph
