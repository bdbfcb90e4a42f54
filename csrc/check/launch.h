// What a kernel would do on the chip: the memory that it uses, and the waits that it implies.
#pragma once

#include "check/observed_call.h"
#include "check/races.h"

namespace softnpu::check {

void begin_kernel(ObservedCall& observed, Values arguments);
void end_kernel(const ObservedCall& call, Values results);

// The host reads or writes the call's CPU tensors, now.
void use_on_host(const ObservedCall& call, Values arguments);

// Returns the race, if it makes one.
std::optional<Finding> use_on_device(Races& races, const at::Tensor& tensor, const Action& action,
                                     bool is_partial);

}  // namespace softnpu::check
