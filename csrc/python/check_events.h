// What csrc/check/ finds, as the checker's rules see it: softnpu/checker/events.py.
#pragma once

#include "python/call_stack.h"

namespace softnpu::python {

// `events` is that module.
pybind11::object event_for(const check::Finding& finding, pybind11::handle events,
                           const CallStack& stack, std::optional<int64_t> max_rank);

}  // namespace softnpu::python
