// Tells the compiler what to inline.
#pragma once

// An inner loop must keep its vectors in registers, so its parts are inlined: one part, or all that
// a function calls. With sanitizers that would take minutes to compile.
#ifdef __SANITIZE_ADDRESS__
#define SOFTNPU_INLINE
#define SOFTNPU_FLATTEN
#else
#define SOFTNPU_INLINE __attribute__((always_inline))
#define SOFTNPU_FLATTEN __attribute__((flatten))
#endif

// For a loop that needs every register to itself, or code too long to copy into each caller.
#define SOFTNPU_OUT_OF_LINE __attribute__((noinline))
