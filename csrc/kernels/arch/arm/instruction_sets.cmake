# In the order of processor.h: narrowest first.

# Before it gives out registers, GCC would move a tile's 6 loads of the left operand to the top of
# the loop. With 24 sums and 4 vectors of the right one, that needs 34 registers, and sums spill.
set(neon_options -O3 $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)

add_instruction_set(baseline VECTOR_BYTES 16 HEADERS <arm_neon.h> OPTIONS ${neon_options})
add_instruction_set(dotprod VECTOR_BYTES 16 HEADERS <arm_neon.h> OPTIONS ${neon_options} -march=armv8.2-a+dotprod)
