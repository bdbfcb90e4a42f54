// Reductions over a row of fp32.
#pragma once

#include <limits>

#include "kernels/simd/shuffles.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// Combines term(index, lanes) over `count` elements. Four running values hide the latency.
template <class Term, class Combine>
SOFTNPU_INLINE inline float reduce_over(int64_t count, float identity, const Term& term,
                                        const Combine& combine) {
  std::array<Vec, 4> totals;
  totals.fill(splat(identity));
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    unroll<4>([&](int64_t n) SOFTNPU_INLINE {
      totals[n] = combine(totals[n], term(i + n * kLanes, AllLanes{}));
    });
  }
  for (; i + kLanes <= count; i += kLanes) totals[0] = combine(totals[0], term(i, AllLanes{}));
  if (i < count) {
    const Vec last = term(i, count - i);
    totals[1] = combine(totals[1],
                        lane_numbers() < static_cast<int32_t>(count - i) ? last : splat(identity));
  }
  return reduce_lanes(combine(combine(totals[0], totals[1]), combine(totals[2], totals[3])),
                      combine);
}

template <class Term>
SOFTNPU_INLINE inline float sum_over(int64_t count, const Term& term) {
  return reduce_over(count, 0, term, [](Vec a, Vec b) SOFTNPU_INLINE { return a + b; });
}

// It may skip a NaN, which the caller's exp then finds.
template <class T>
inline float max_of(const T* values, int64_t count) {
  return reduce_over(
      count, -std::numeric_limits<float>::infinity(),
      [&](int64_t i, auto lanes) SOFTNPU_INLINE { return load_vec(values + i, lanes); },
      [](Vec a, Vec b) SOFTNPU_INLINE { return clamp_min(a, b); });
}

// to += from, where both have fp32 rows that are padded to whole vectors.
inline void add_rows(const Matrix& from, const Matrix& to) {
  for (int64_t row = 0; row < to.rows; ++row) {
    const float* source = from.at(row);
    float* target = to.at(row);
    for (int64_t i = 0; i < to.cols; i += kLanes)
      store_vec(target + i, load_vec(target + i) + load_vec(source + i));
  }
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
