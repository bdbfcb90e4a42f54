// Lets a kernel on whole rows be written for fp32 alone. Other operands pass through a buffer.
#pragma once

#include "kernels/scratch.h"
#include "kernels/simd/row_sums.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// Elements that pay for waking a thread.
inline constexpr int64_t kRowGrain = 1 << 13;

// Calls body(row, inputs..., out) with an fp32 pointer into each matrix, for each of `rows`, on the
// calling thread. If `out` is absent, what the body writes there is dropped.
template <size_t kInputs, class Body>
void for_each_row(Range rows, const std::array<Matrix, kInputs>& inputs, const Matrix& out,
                  const Body& body) {
  constexpr int64_t kBlockElements = 2048;
  const int64_t width = inputs[0].cols;
  const int64_t height = ceil_div(kBlockElements, width);
  const Matrix buffers = thread_scratch(Slot::caller, (kInputs + 1) * height, width);
  for (int64_t first = rows.begin; first < rows.end; first += height) {
    const Range block{first, std::min(first + height, rows.end)};
    const auto stand_in = [&](const Matrix& operand, int64_t buffer) {
      if (operand && operand.has_fp32_rows()) return operand.row_range(block);
      return buffers.row_range(Range{0, block.size()}.shifted(buffer * height));
    };
    std::array<Matrix, kInputs> sources;
    for (size_t n = 0; n < kInputs; ++n) {
      sources[n] = stand_in(inputs[n], n);
      if (!inputs[n].has_fp32_rows()) convert({inputs[n].row_range(block), sources[n]});
    }
    const Matrix target = stand_in(out, kInputs);
    for (int64_t i = 0; i < block.size(); ++i) {
      call_with<kInputs>([&](auto... source) { body(first + i, source..., target.at(i)); },
                         [&](int64_t n) { return sources[n].at(i); });
    }
    if (out && !out.has_fp32_rows()) convert({target, out.row_range(block)});
  }
}

// The same for all rows, on all threads.
template <size_t kInputs, class Body>
void for_each_row(const std::array<Matrix, kInputs>& inputs, const Matrix& out, const Body& body) {
  parallel_for(out.rows, ceil_div(kRowGrain, out.cols),
               [&](Range rows) { for_each_row(rows, inputs, out, body); });
}

// out[i] = value(i, lanes) for a whole row.
template <class Value>
SOFTNPU_INLINE inline void fill_row(float* out, int64_t count, const Value& value) {
  for_each_vector(count, [&](int64_t i, auto lanes)
                             SOFTNPU_INLINE { store_vec(out + i, value(i, lanes), lanes); });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
