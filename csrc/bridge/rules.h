// Where the device must do more than the CPU kernel does, by family of operators. This is the one
// place that lists them.
#pragma once

#include <ATen/core/function_schema.h>

namespace softnpu::bridge {

struct Rules {
  // Half precision is computed in fp32 and rounded once: ATen lacks it, sums in it, or is slow.
  bool widens_half = false;
  // But bfloat16 stays as it is on a processor with instructions for it, which oneDNN then uses.
  bool has_native_bfloat16 = false;
  // The same for complex half alone.
  bool widens_complex_half = false;
  // Widening, for a composite that refuses half precision before it reaches any kernel.
  bool widens_composite = false;
  // Floating-point arguments may differ in dtype, as on the chip. The first result takes the first
  // argument's dtype, and the others the weight's.
  bool mixes_floats = false;
  // Class targets and indices may be int32, as on the chip.
  bool takes_int32 = false;
  // Some tensor arguments describe shapes, and so live on the CPU.
  bool takes_host_tensors = false;
  // ATen's composite kernel knows only some devices, so the bridge takes the call as a whole.
  bool replaces_composite = false;
  // The CPU kernel of a sparse, nested or quantized tensor serves any device as it is.
  bool is_device_agnostic = false;

  bool adapts_dtypes() const {
    return widens_half || widens_complex_half || mixes_floats || takes_int32;
  }
};

// Of one of ATen's operators.
Rules rules_for(const c10::FunctionSchema& schema);

}  // namespace softnpu::bridge
