// The operator softnpu::triton_launch. As a launch goes through the dispatcher, graphs, the checker
// and the profiler see it as they see any kernel.
#pragma once

#include "triton/program.h"

namespace softnpu::triton {

// Returns the number by which the operator names the program. It is kept until the process ends.
int64_t load_program(Program program);

}  // namespace softnpu::triton
