// Linear resampling of rows.
#pragma once

#include "kernels/matrix.h"

namespace softnpu::kernels {

// Positions are counted in 32 bits.
inline constexpr int64_t kMaxResampledWidth = 1 << 30;

// Forward writes `resampled` from `source`. Backward is its transpose: it reads a gradient in
// `resampled` and writes one in `source`.
struct LinearResampling {
  Matrix source;     // [rows, source width]
  Matrix resampled;  // [rows, resampled width]; contiguous when it is written
  float step;        // source positions per resampled position
  bool align_corners;
};
SOFTNPU_KERNEL(upsample_linear, LinearResampling);
SOFTNPU_KERNEL(upsample_linear_backward, LinearResampling);

}  // namespace softnpu::kernels
