# In the order of processor.h: narrowest first.

# Only processors without AVX2 run this one, and -O3 doubles its time to compile.
add_instruction_set(baseline VECTOR_BYTES 16 HEADERS <emmintrin.h>)

# Generic tuning splits unaligned 256-bit accesses, which no processor with AVX2 needs.
add_instruction_set(avx2 VECTOR_BYTES 32 HEADERS <immintrin.h> OPTIONS -O3 -march=x86-64-v3 -mtune=skylake)

# GCC 12 warns about the undefined vectors in its own AVX-512 header.
add_instruction_set(avx512 VECTOR_BYTES 64 HEADERS <immintrin.h>
                    OPTIONS -O3 -march=x86-64-v4 -mtune=icelake-server -mprefer-vector-width=512
                    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
