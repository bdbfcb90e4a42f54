// Whether the chip would take a call.
#pragma once

#include "check/call.h"

namespace softnpu::check {

// Sets `call.is_narrowed`, and says whether the call is itself a cast that the chip narrows.
bool follow_float64(Call& call, Values arguments, const Placement& placement);

void check_facts(const Call& call, Values arguments, bool is_outermost);

// For a kernel's arguments, and again for its results.
void check_rank(Call& call, Values values);

}  // namespace softnpu::check
