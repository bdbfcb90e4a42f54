#pragma once

#include "kernels/simd/vec.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// Fetches a matrix with dense rows into L2 in memory order, a little at a time. Memory delivers one
// stream faster than the many that a band of rows makes.
class Prefetcher {
 public:
  explicit Prefetcher(const Matrix& rows)
      : row_(static_cast<const char*>(rows.data)),
        row_bytes_(rows.cols * size_of(rows.dtype)),
        stride_bytes_(rows.row_stride * size_of(rows.dtype)) {}

  SOFTNPU_INLINE void fetch_line() {
    __builtin_prefetch(row_ + offset_, 0, 2);
    offset_ += 64;
    if (offset_ < row_bytes_) return;
    offset_ = 0;
    row_ += stride_bytes_;
  }

 private:
  const char* row_;
  int64_t offset_ = 0;
  int64_t row_bytes_;
  int64_t stride_bytes_;
};

}  // namespace softnpu::kernels::SOFTNPU_ISA
