#include "kernels/recurrent.h"

#include <array>

namespace softnpu::kernels {
namespace {

// In the order of Trace's members. 0 for a part that the cell does not need.
std::array<int64_t, 4> trace_widths(const RecurrentShape& shape) {
  return {shape.kept_gate_width(), shape.state, shape.cell == Cell::lstm ? shape.hidden : 0,
          shape.projected ? shape.hidden : 0};
}

}  // namespace

int64_t trace_floats(const RecurrentShape& shape) {
  int64_t floats = 0;
  for (const int64_t width : trace_widths(shape)) {
    if (width > 0) floats += shape.rows() * padded_stride(width);
  }
  return floats;
}

Trace lay_out_trace(const RecurrentShape& shape, float* memory) {
  const auto take = [&](int64_t width) {
    if (width == 0) return Matrix{};
    const Matrix part = fp32_matrix(memory, shape.rows(), width, padded_stride(width));
    memory += part.rows * part.row_stride;
    return part;
  };
  const auto widths = trace_widths(shape);
  return {take(widths[0]), take(widths[1]), take(widths[2]), take(widths[3])};
}

}  // namespace softnpu::kernels
