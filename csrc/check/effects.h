// What a kernel would do on the chip: the memory that it uses, and the waits that it implies.
#pragma once

#include "check/call.h"
#include "check/races.h"

namespace softnpu::check {

// A composite that is one kernel upstream still waits for a shape that depends on the data.
void note_inner_call(Call& kernel, const Operator& op, Values arguments);

void begin_kernel(Call& call, Values arguments);
void end_kernel(const Call& call, Values results);

// The host reads or writes the call's CPU tensors, now.
void use_on_host(const Call& call, Values arguments);

// Returns the race, if it makes one.
std::optional<Finding> use_on_device(Races& races, const at::Tensor& tensor, const Action& action,
                                     bool is_partial);

}  // namespace softnpu::check
