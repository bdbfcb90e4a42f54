// Rotary position embedding: out = x * cos + turn(x) * sin, where turn maps each pair (a, b) of a
// row to (-b, a).
#pragma once

#include "kernels/matrix.h"

namespace softnpu::kernels {

// Which elements of a row are a pair: i and i + width / 2, or 2i and 2i + 1.
enum class Pairing : uint8_t { halves, neighbours };

using GridIndex = std::array<int64_t, 3>;

// Dense rows on a grid of three dimensions. Strides count elements, and may be 0 to broadcast.
struct RowGrid {
  void* data;
  Dtype dtype;
  GridIndex strides;

  template <class T>
  T* at(const GridIndex& index) const {
    return static_cast<T*>(data) + index[0] * strides[0] + index[1] * strides[1] +
           index[2] * strides[2];
  }
};

// No size is 0, and the width is even.
struct Rotation {
  Pairing pairing;
  bool transposed;  // applies the transpose of the linear map, which is its gradient
  GridIndex sizes;
  int64_t width;
  RowGrid x;
  RowGrid cos;  // in the dtype of x, or fp32
  RowGrid sin;  // in the dtype of cos
  RowGrid out;  // in the dtype of x
};
SOFTNPU_KERNEL(rotate, Rotation);

// grad * x and grad * turn(x), summed over the dimensions that the tables were broadcast along.
struct RotationTableGradients {
  Pairing pairing;
  GridIndex sizes;
  GridIndex table_sizes;  // each is 1, or as in `sizes`
  int64_t width;
  RowGrid x;
  RowGrid grad;      // in the dtype of x
  RowGrid grad_cos;  // fp32
  RowGrid grad_sin;  // fp32
};
SOFTNPU_KERNEL(rotation_table_gradients, RotationTableGradients);

}  // namespace softnpu::kernels
