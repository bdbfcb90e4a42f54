// The vectors of any processor. Every instruction set's header has these names.
#pragma once

#include "kernels/arch/vector_types.h"

namespace softnpu::kernels::SOFTNPU_ISA {

#ifdef __aarch64__
inline constexpr int64_t kVectorRegisters = 32;
#else
inline constexpr int64_t kVectorRegisters = 16;
#endif

// The set's own dot products. Without one, int8 is widened to int16, and bfloat16 to fp32.
using Int8Formats = Formats<>;
using BFloat16Formats = Formats<>;

}  // namespace softnpu::kernels::SOFTNPU_ISA
