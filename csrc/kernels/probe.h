// A loop that shows the machine's limit, against which the benchmark rates the kernels.
#pragma once

#include <cstdint>

#include "kernels/isa.h"

namespace softnpu::kernels {

// Every thread does `rounds` rounds of independent multiply-adds in registers.
struct PeakProbe {
  int64_t rounds;
  int64_t* operations;  // receives the floating-point operations done
};
SOFTNPU_KERNEL(probe_peak, PeakProbe);

}  // namespace softnpu::kernels
