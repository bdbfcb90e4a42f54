// What the two forms of the matrix product share. Everything here runs on the calling thread.
#pragma once

#include "kernels/gemm.h"
#include "kernels/simd/tile.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// Up to this many rows, packing b would cost about as much as the product.
inline constexpr int64_t kFewRows = 8;

// Reads b once, where it lies. b has dense rows or dense columns.
void gemm_few_rows(const Gemm& whole);

// Chooses the form by the product's shape.
void gemm_on_this_thread(const Gemm& product);

// Writes product.out from the fp32 sums of a * b, which it overwrites.
void finish_product(const Gemm& product, const Matrix& sums);

}  // namespace softnpu::kernels::SOFTNPU_ISA
