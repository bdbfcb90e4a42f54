// Gated linear units: activation(gate) * linear. The operands have one shape and dtype, and dense
// rows.
#pragma once

#include "kernels/matrix.h"

namespace softnpu::kernels {

enum class Activation : uint8_t { silu, gelu, tanh_gelu };

struct GatedUnit {
  Activation activation;
  Matrix gate;
  Matrix linear;
  Matrix out;
  Matrix activated;  // optional: activation(gate)
};
SOFTNPU_KERNEL(gated_unit, GatedUnit);

// The activation is computed again, which costs less than reading it.
struct GatedUnitBackward {
  Activation activation;
  Matrix gate;
  Matrix linear;
  Matrix grad_out;
  Matrix grad_gate;
  Matrix grad_linear;
};
SOFTNPU_KERNEL(gated_unit_backward, GatedUnitBackward);

}  // namespace softnpu::kernels
