// The view through which kernels see memory.
#pragma once

#include <cstdint>

#include "kernels/isa.h"
#include "kernels/threads.h"

namespace softnpu::kernels {

// Storage types. Arithmetic is always fp32.
enum class Dtype : uint8_t { f32, f16, bf16 };

constexpr int64_t size_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }

// Does not own its data. Strides count elements, and may be 0 to broadcast. A default-constructed
// matrix stands for an absent optional argument, and so does every part of it.
struct Matrix {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 1;

  explicit operator bool() const { return data != nullptr; }

  template <class T = float>
  T* at(int64_t row, int64_t col = 0) const {
    return static_cast<T*>(data) + row * row_stride + col * col_stride;
  }

  Matrix shifted(int64_t elements) const {
    Matrix moved = *this;
    if (data != nullptr) moved.data = static_cast<char*>(data) + elements * size_of(dtype);
    return moved;
  }

  Matrix block(Range row_range, Range col_range) const {
    Matrix part = shifted(row_range.begin * row_stride + col_range.begin * col_stride);
    part.rows = row_range.size();
    part.cols = col_range.size();
    return part;
  }

  Matrix row_range(Range range) const { return block(range, {0, cols}); }
  Matrix col_range(Range range) const { return block({0, rows}, range); }
  Matrix transposed() const { return {data, dtype, cols, rows, col_stride, row_stride}; }

  // The first row, `count` times.
  Matrix repeated(int64_t count) const { return {data, dtype, count, cols, 0, col_stride}; }

  bool has_dense_rows() const { return col_stride == 1 || cols == 1; }
  bool has_fp32_rows() const { return dtype == Dtype::f32 && has_dense_rows(); }
};

inline Matrix fp32_matrix(float* data, int64_t rows, int64_t cols, int64_t row_stride) {
  return {data, Dtype::f32, rows, cols, row_stride, 1};
}

// A stride for fp32 rows: whole cache lines, and no multiple of 1 KiB, which would crowd a column
// into a few cache sets.
constexpr int64_t padded_stride(int64_t cols) {
  const int64_t stride = round_up(cols, 16);
  return stride % 256 == 0 ? stride + 16 : stride;
}

// Copies between any dtypes and strides, on the calling thread. The shapes are equal.
struct Conversion {
  Matrix from;
  Matrix to;
};
SOFTNPU_KERNEL(convert, Conversion);

}  // namespace softnpu::kernels
