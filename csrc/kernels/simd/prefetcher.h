#pragma once

#include "kernels/simd/vec.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// Fetches a matrix with dense rows into L2 in memory order, a little at a time. Memory delivers one
// stream faster than the many that a band of rows makes.
class Prefetcher {
 public:
  // For a reader that goes over its own rows `passes` times, each fetch moves on by less.
  explicit Prefetcher(const Matrix& rows, int64_t passes = 1)
      : step_(ceil_div(64, passes)),
        row_(static_cast<const char*>(rows.data)),
        row_bytes_(rows.cols * size_of(rows.dtype)),
        stride_bytes_(rows.row_stride * size_of(rows.dtype)) {}

  SOFTNPU_INLINE void fetch_line() {
    __builtin_prefetch(row_ + offset_, 0, 2);
    offset_ += step_;
    if (offset_ < row_bytes_) return;
    offset_ = 0;
    row_ += stride_bytes_;
  }

 private:
  int64_t step_;
  const char* row_;
  int64_t offset_ = 0;
  int64_t row_bytes_;
  int64_t stride_bytes_;
};

}  // namespace softnpu::kernels::SOFTNPU_ISA
