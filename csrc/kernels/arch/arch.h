// Picks the architecture. All code gets its processor.h. A file that is built for one instruction
// set also gets that set's vectors: the primitives that it has instructions for, and then the
// portable forms of the rest.
#pragma once

#ifdef __x86_64__
#include "kernels/arch/x86/processor.h"
#elif defined(__aarch64__) && defined(__linux__)
#include "kernels/arch/arm/processor.h"
#else
#include "kernels/arch/portable/processor.h"
#endif

#ifdef SOFTNPU_ISA
#ifdef SOFTNPU_ISA_AVX512
#include "kernels/arch/x86/avx512.h"
#elif defined(SOFTNPU_ISA_AVX2)
#include "kernels/arch/x86/avx2.h"
#elif defined(__x86_64__)
#include "kernels/arch/x86/sse2.h"
#elif defined(SOFTNPU_ISA_DOTPROD)
#include "kernels/arch/arm/dotprod.h"
#elif defined(__aarch64__) && defined(__linux__)
#include "kernels/arch/arm/baseline.h"
#else
#include "kernels/arch/portable/baseline.h"
#endif

#include "kernels/arch/portable/floats.h"
#include "kernels/arch/portable/halves.h"
#include "kernels/arch/portable/memory.h"
#include "kernels/arch/portable/words.h"
#endif
