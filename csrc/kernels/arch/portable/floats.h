// Arithmetic that the vectors have no operator for.
#pragma once

#include <cmath>

#include "kernels/arch/vector_types.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// Rounded once where the processor can.
SOFTNPU_PORTABLE inline Vec fmadd(Vec a, Vec b, Vec c) { return a * b + c; }

// Some multiply-add of the two that can overwrite `chain`, and so copies no register. It is for
// measuring the processor's peak.
SOFTNPU_PORTABLE inline Vec extend_chain(Vec chain, Vec term) { return fmadd(chain, term, term); }

// A NaN in `value` passes, and one in `limit` is ignored.
SOFTNPU_PORTABLE inline Vec clamp_min(Vec value, Vec limit) {
  return limit > value ? limit : value;
}
SOFTNPU_PORTABLE inline Vec clamp_max(Vec value, Vec limit) {
  return limit < value ? limit : value;
}

SOFTNPU_PORTABLE inline Vec sqrt(Vec value) {
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = std::sqrt(value[lane]);
  return value;
}

// A NaN is not zero.
SOFTNPU_PORTABLE inline bool any_nonzero(Vec value) {
  bool any = false;
  for (int lane = 0; lane < kLanes; ++lane) any |= value[lane] != 0;
  return any;
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
