#include <cmath>

#include "kernels/rows.h"
#include "kernels/simd/row_blocks.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// An optional [1, width] parameter in fp32.
const float* fp32_row(Workspace& workspace, const Matrix& parameter, int64_t width,
                      float otherwise) {
  if (parameter && parameter.has_fp32_rows()) return parameter.at(0);
  const Matrix row = workspace.matrix(1, width);
  convert({parameter ? parameter : Matrix{&otherwise, Dtype::f32, 1, width, 0, 0}, row});
  return row.at(0);
}

SOFTNPU_INLINE inline float mean_of(const float* x, int64_t width) {
  return sum_over(width,
                  [&](int64_t i, auto lanes) SOFTNPU_INLINE { return load_vec(x + i, lanes); }) /
         static_cast<float>(width);
}

void write_statistic(const Matrix& column, int64_t row, float value) {
  with_type(column.dtype, [&]<class T>() { *column.at<T>(row) = value; });
}

float read_statistic(const Matrix& column, int64_t row) {
  float value = 0;
  with_type(column.dtype, [&]<class T>() { value = *column.at<T>(row); });
  return value;
}

}  // namespace

void normalize(const Normalization& call) {
  const int64_t width = call.input.cols;
  Workspace workspace;
  const float* weight = fp32_row(workspace, call.weight, width, 1);
  const float* bias = call.bias ? fp32_row(workspace, call.bias, width, 0) : nullptr;
  for_each_row<1>({call.input}, call.out, [&](int64_t row, const float* x, float* y) {
    const float mean = call.centres ? mean_of(x, width) : 0;
    const auto centred = [&](int64_t i, auto lanes)
                             SOFTNPU_INLINE { return load_vec(x + i, lanes) - Vec(mean); };
    const float squares = sum_over(width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
      return centred(i, lanes) * centred(i, lanes);
    });
    const float scale = 1 / std::sqrt(squares / static_cast<float>(width) + call.epsilon);
    fill_row(y, width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
      const Vec scaled = centred(i, lanes) * Vec(scale) * load_vec(weight + i, lanes);
      return bias != nullptr ? scaled + load_vec(bias + i, lanes) : scaled;
    });
    if (call.mean) write_statistic(call.mean, row, mean);
    write_statistic(call.scale, row, scale);
  });
}

void normalize_backward(const NormalizationBackward& call) {
  // Each run of rows sums its own share of the parameters' gradients. Short runs keep rounding low.
  constexpr int64_t kMostRuns = 32;
  const int64_t rows = call.input.rows;
  const int64_t width = call.input.cols;
  const int64_t runs = std::min(ceil_div(rows, 16), kMostRuns);
  const float share = 1 / static_cast<float>(width);
  Workspace workspace;
  const float* weight = fp32_row(workspace, call.weight, width, 1);
  const Matrix partial = workspace.matrix(2 * runs, width);

  parallel_for(runs, ceil_div(kRowGrain * runs, rows * width), [&](Range range) {
    for (int64_t run = range.begin; run < range.end; ++run) {
      float* grad_weight = partial.at(2 * run);
      float* grad_bias = partial.at(2 * run + 1);
      std::fill_n(grad_weight, 2 * partial.row_stride, 0.F);
      const auto differentiate = [&](int64_t row, const float* x, const float* dy, float* dx) {
        const Vec mean(call.centres ? mean_of(x, width) : 0);
        const Vec scale(read_statistic(call.scale, row));
        const auto normal = [&](int64_t i, auto lanes)
                                SOFTNPU_INLINE { return (load_vec(x + i, lanes) - mean) * scale; };
        // The weighted gradient waits in dx, rounded, so that it can cancel its mean exactly.
        const float weighted_sum = sum_over(width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
          const Vec product = load_vec(dy + i, lanes) * load_vec(weight + i, lanes);
          store_vec(dx + i, product, lanes);
          return product;
        });
        const auto weighted = [&](int64_t i, auto lanes)
                                  SOFTNPU_INLINE { return load_vec(dx + i, lanes); };
        const Vec offset(call.centres ? weighted_sum * share : 0);
        const Vec slope(share * sum_over(width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
                          return weighted(i, lanes) * normal(i, lanes);
                        }));
        fill_row(dx, width, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
          const Vec grad = load_vec(dy + i, lanes);
          store_vec(grad_weight + i, fmadd(grad, normal(i, lanes), load_vec(grad_weight + i)));
          if (call.grad_bias) store_vec(grad_bias + i, grad + load_vec(grad_bias + i));
          return (weighted(i, lanes) - offset - normal(i, lanes) * slope) * scale;
        });
      };
      for_each_row<2>(share_of(rows, run, runs), {call.input, call.grad_out}, call.grad_input,
                      differentiate);
    }
  });

  for (int64_t run = 1; run < runs; ++run)
    add_rows(partial.row_range({2 * run, 2 * run + 2}), partial.row_range({0, 2}));
  if (call.grad_weight) convert({partial.row_range({0, 1}), call.grad_weight});
  if (call.grad_bias) convert({partial.row_range({1, 2}), call.grad_bias});
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
