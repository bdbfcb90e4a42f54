// A sparse matrix times a dense one: each row of the result is a weighted sum of a few rows.
#pragma once

#include <span>

#include "kernels/matrix.h"

namespace softnpu::kernels {

struct RowTerm {
  int64_t source;
  float weight;
};

// Every matrix has dense rows of one width, which is not 0.
struct RowMix {
  Matrix rows;
  std::span<const RowTerm> terms;
  std::span<const int64_t> starts;  // row i sums the terms from starts[i] to starts[i + 1]
  Matrix out;                       // in the dtype of `rows`, or fp32

  // Optional, with the shape of `out` and the dtype of `rows`. Each term of row i then also gets
  // the dot product of its source with partners[i].
  Matrix partners;
  std::span<float> dots;
};
SOFTNPU_KERNEL(mix_rows, RowMix);

}  // namespace softnpu::kernels
