#include <cmath>

#include "kernels/rows.h"
#include "kernels/simd/math.h"
#include "kernels/simd/row_blocks.h"

namespace softnpu::kernels::SOFTNPU_ISA {

void softmax(const Softmax& call) {
  const int64_t width = call.out.cols;
  for_each_row<1>({call.input}, call.out, [&](int64_t /*row*/, const float* x, float* y) {
    const Vec maximum = splat(max_of(x, width));
    const auto shifted = [&](int64_t i, auto lanes)
                             SOFTNPU_INLINE { return load_vec(x + i, lanes) - maximum; };
    if (call.logarithm) {
      const Vec log_sum = splat(std::log(sum_over(
          width, [&](int64_t i, auto lanes) SOFTNPU_INLINE { return exp(shifted(i, lanes)); })));
      fill_row(y, width,
               [&](int64_t i, auto lanes) SOFTNPU_INLINE { return shifted(i, lanes) - log_sum; });
      return;
    }
    const Vec factor = splat(1 / sum_over(width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
                               const Vec weight = exp(shifted(i, lanes));
                               store_vec(y + i, weight, lanes);
                               return weight;
                             }));
    fill_row(y, width,
             [&](int64_t i, auto lanes) SOFTNPU_INLINE { return load_vec(y + i, lanes) * factor; });
  });
}

void softmax_backward(const SoftmaxBackward& call) {
  const int64_t width = call.out.cols;
  for_each_row<2>(
      {call.out, call.grad_out}, call.grad_input,
      [&](int64_t /*row*/, const float* y, const float* dy, float* dx) {
        if (call.logarithm) {
          const Vec sum = splat(sum_over(width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
            return load_vec(dy + i, lanes);
          }));
          fill_row(dx, width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
            return load_vec(dy + i, lanes) - exp(load_vec(y + i, lanes)) * sum;
          });
          return;
        }
        const Vec mean = splat(sum_over(width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
          return load_vec(dy + i, lanes) * load_vec(y + i, lanes);
        }));
        fill_row(dx, width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
          return (load_vec(dy + i, lanes) - mean) * load_vec(y + i, lanes);
        });
      });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
