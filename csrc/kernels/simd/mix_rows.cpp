#include "kernels/mix_rows.h"

#include "kernels/simd/row_blocks.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

template <class T, class Out>
SOFTNPU_FLATTEN void sum_terms(const Matrix rows, std::span<const RowTerm> terms, Out* out) {
  const auto sum_vectors = [&]<int64_t kCount>(int64_t col, auto lanes) {
    std::array<Vec, kCount> sums;
    sums.fill(Vec{});
    for (const RowTerm& term : terms) {
      const T* source = rows.at<T>(term.source) + col;
      unroll<kCount>([&](int64_t n) {
        sums[n] = fmadd(load_vec(source + n * kLanes, lanes), splat(term.weight), sums[n]);
      });
    }
    unroll<kCount>([&](int64_t n) { store_vec(out + col + n * kLanes, sums[n], lanes); });
  };
  int64_t col = 0;
  for (; col + 4 * kLanes <= rows.cols; col += 4 * kLanes)
    sum_vectors.template operator()<4>(col, AllLanes{});
  for_each_vector(rows.cols - col, [&](int64_t i, auto lanes) {
    sum_vectors.template operator()<1>(col + i, lanes);
  });
}

template <class T>
float dot(const T* a, const T* b, int64_t count) {
  return sum_over(count, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
    return load_vec(a + i, lanes) * load_vec(b + i, lanes);
  });
}

template <class T>
void mix_one(const RowMix& call, int64_t row) {
  const Range own{call.starts[row], call.starts[row + 1]};
  for (int64_t i = own.begin; call.partners && i < own.end; ++i) {
    call.dots[i] =
        dot(call.rows.at<T>(call.terms[i].source), call.partners.at<T>(row), call.rows.cols);
  }
  const std::span terms = call.terms.subspan(own.begin, own.size());
  if (call.out.dtype == Dtype::f32) return sum_terms<T>(call.rows, terms, call.out.at<float>(row));
  sum_terms<T>(call.rows, terms, call.out.at<T>(row));
}

}  // namespace

void mix_rows(const RowMix& call) {
  parallel_for(call.out.rows, ceil_div(kRowGrain, call.out.cols), [&](Range range) {
    with_type(call.rows.dtype, [&]<class T>() {
      for (int64_t row = range.begin; row < range.end; ++row) mix_one<T>(call, row);
    });
  });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
