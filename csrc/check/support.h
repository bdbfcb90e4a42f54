// Whether the chip would take a call.
#pragma once

#include "check/call.h"

namespace softnpu::check {

// Sets `call.is_narrowed`, and says whether the call is itself a cast that the chip narrows.
bool follow_float64(Call& call, Values arguments, const Placement& placement);

void check_facts(const Call& call, Values arguments, bool is_outermost);

void check_rank_of_arguments(Call& call, Values arguments);
void check_rank_of_results(const Call& call, Values results);

}  // namespace softnpu::check
