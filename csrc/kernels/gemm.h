// The matrix product.
#pragma once

#include "kernels/matrix.h"

namespace softnpu::kernels {

// out = alpha * a * b + beta * addend, summed in fp32 and rounded once. Each operand has its own
// dtype and strides. The result does not depend on the number of threads.
struct Gemm {
  Matrix a;       // [m, k]
  Matrix b;       // [k, n]
  Matrix out;     // [m, n]
  Matrix addend;  // [m, n] or absent; may be `out` itself, or a bias with a row stride of 0
  float alpha = 1;
  float beta = 1;

  Gemm block(Range rows, Range cols) const {
    return {a.row_range(rows),
            b.col_range(cols),
            out.block(rows, cols),
            addend.block(rows, cols),
            alpha,
            beta};
  }

  Gemm transposed() const {
    return {b.transposed(), a.transposed(), out.transposed(), addend.transposed(), alpha, beta};
  }
};
SOFTNPU_KERNEL(gemm, Gemm);

// `count` products whose operands lie at even distances.
struct BatchedGemm {
  struct Strides {
    int64_t a;
    int64_t b;
    int64_t out;
    int64_t addend;
  };

  Gemm first;
  int64_t count;
  Strides strides;
};
SOFTNPU_KERNEL(batched_gemm, BatchedGemm);

}  // namespace softnpu::kernels
