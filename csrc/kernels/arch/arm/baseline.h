// What every AArch64 processor has.
#pragma once

#include "kernels/arch/arm/neon.h"

namespace softnpu::kernels::SOFTNPU_ISA {

using Int8Formats = Formats<>;
using BFloat16Formats = Formats<>;

}  // namespace softnpu::kernels::SOFTNPU_ISA
