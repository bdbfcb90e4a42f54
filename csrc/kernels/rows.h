// Functions of each row as a whole: normalisation and softmax. Operands have any dtypes and
// strides.
#pragma once

#include "kernels/matrix.h"

namespace softnpu::kernels {

// Each thread keeps buffers of a few rows.
inline constexpr int64_t kLongestRow = 1 << 20;

// Layer norm, or RMS norm if it does not centre.
struct Normalization {
  bool centres;
  Matrix input;   // [rows, width]
  Matrix weight;  // [1, width], optional
  Matrix bias;    // [1, width], optional
  Matrix out;     // [rows, width]
  Matrix mean;    // [rows, 1], only if it centres
  Matrix scale;   // [rows, 1]: 1 / sqrt(mean square + epsilon)
  float epsilon;
  // Both or neither: `input + residual` is rounded into `sum`, and that is normalised. `out` may be
  // `input`, and `sum` may be `residual`.
  Matrix residual;
  Matrix sum;
  bool on_host = false;  // temporary memory must not come from the device
};
SOFTNPU_KERNEL(normalize, Normalization);

// Each gradient is optional. The mean is computed again, because a stored one may be rounded.
struct NormalizationBackward {
  bool centres;
  Matrix input;
  Matrix weight;
  Matrix scale;
  Matrix grad_out;
  Matrix grad_input;
  Matrix grad_weight;
  Matrix grad_bias;
  Matrix grad_bypass;  // optional: what reaches the input by another path, to add to `grad_input`
  bool on_host = false;
};
SOFTNPU_KERNEL(normalize_backward, NormalizationBackward);

struct Softmax {
  bool logarithm;
  Matrix input;
  Matrix out;
};
SOFTNPU_KERNEL(softmax, Softmax);

struct SoftmaxBackward {
  bool logarithm;
  Matrix out;
  Matrix grad_out;
  Matrix grad_input;
};
SOFTNPU_KERNEL(softmax_backward, SoftmaxBackward);

}  // namespace softnpu::kernels
