// One operator's call, from the dispatcher's entry to its return.
#pragma once

#include "check/operators.h"
#include "check/region.h"

namespace softnpu::check {

// The tensors, and the device that it names, decide where a call runs.
struct Placement {
  std::optional<c10::DeviceIndex> device;  // the first npu
  // Its tensors are fakes or wrappers. Any real work comes as further calls.
  bool is_wrapped = false;
  bool has_float64 = false;
};

Placement placement_of(Values arguments);

// One side of a copy.
struct Endpoint {
  c10::Device device;
  std::optional<Region> region;  // none without plain memory
  bool is_contiguous;
  bool is_pinned;

  explicit Endpoint(const at::Tensor& tensor);
};

struct Call {
  const Operator* op = nullptr;  // null for work that only announces itself, as a backward node's
  std::optional<c10::DeviceIndex> device;
  Location location;
  bool is_launched = false;        // the chip would run a kernel for it now
  bool is_narrowed = false;        // its float64 results would be float32 on the chip
  bool is_blocking = false;        // the host waits for the stream before the call returns
  bool is_rank_settled = true;     // whatever that of its results
  std::optional<Endpoint> source;  // of a copy to another device
  bool non_blocking = false;       // likewise
  c10::SmallVector<const void*, 4> new_blocks;

  // On that device's current stream, or on the host.
  Action action(std::optional<c10::DeviceIndex> where, bool writes = false) const;
};

// Null unless it is a dense tensor with elements, and a storage that holds them.
const void* block_under(const at::Tensor& tensor);

// Calls visit(tensor) for each defined tensor in a value.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) {
      if (!element.isTensor() && !element.isNone()) return;
      for_each_tensor(element, visit);
    }
  }
}

template <class Visit>
void for_each_tensor(Values values, const Visit& visit) {
  for (const c10::IValue& value : values) for_each_tensor(value, visit);
}

}  // namespace softnpu::check
