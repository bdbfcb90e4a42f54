#include "kernels/simd/shuffles.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

template <class From, class To>
void copy_rows(const Matrix from, const Matrix to) {
  for (int64_t row = 0; row < to.rows; ++row) {
    const From* source = from.at<From>(row);
    To* target = to.at<To>(row);
    for_each_vector(to.cols, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
      store_vec(target + i, load_vec(source + i, lanes), lanes);
    });
  }
}

template <class From, class To>
void fill_rows(const Matrix from, const Matrix to) {
  for (int64_t row = 0; row < to.rows; ++row) {
    const Vec value = splat(static_cast<float>(*from.at<From>(row)));
    To* target = to.at<To>(row);
    for_each_vector(to.cols, [&](int64_t i, auto lanes)
                                 SOFTNPU_INLINE { store_vec(target + i, value, lanes); });
  }
}

// `from` has dense columns and `to` dense rows.
template <class From, class To>
SOFTNPU_FLATTEN void copy_transposing(const Matrix from, const Matrix to) {
  for (int64_t col = 0; col < to.cols; col += kLanes) {
    const int64_t cols = std::min(kLanes, to.cols - col);
    for (int64_t row = 0; row < to.rows; row += kLanes) {
      const int64_t rows = std::min(kLanes, to.rows - row);
      const From* source = from.at<From>(row, col);
      To* target = to.at<To>(row, col);
      Square square;
      // The next columns are too far apart for the hardware prefetcher.
      if (col + kLanes < to.cols) {
        unroll<kLanes>(
            [&](int64_t i) { __builtin_prefetch(source + (kLanes + i) * from.col_stride); });
      }
      if (rows == kLanes && cols == kLanes) {
        unroll<kLanes>([&](int64_t i) { square[i] = load_vec(source + i * from.col_stride); });
        transpose(square);
        unroll<kLanes>([&](int64_t i) { store_vec(target + i * to.row_stride, square[i]); });
      } else {
        unroll<kLanes>([&](int64_t i) {
          square[i] = i < cols ? load_vec(source + i * from.col_stride, rows) : Vec{};
        });
        transpose(square);
        unroll<kLanes>([&](int64_t i) {
          if (i < rows) store_vec(target + i * to.row_stride, square[i], cols);
        });
      }
    }
  }
}

template <class From, class To>
void copy_elements(const Matrix from, const Matrix to) {
  for (int64_t row = 0; row < to.rows; ++row) {
    for (int64_t col = 0; col < to.cols; ++col) {
      *to.at<To>(row, col) = static_cast<float>(*from.at<From>(row, col));
    }
  }
}

}  // namespace

void convert(const Conversion& conversion) {
  const bool by_columns = conversion.to.rows > 1 && conversion.to.row_stride == 1;
  const Matrix from = by_columns ? conversion.from.transposed() : conversion.from;
  const Matrix to = by_columns ? conversion.to.transposed() : conversion.to;
  if (to.rows == 0 || to.cols == 0) return;

  with_type(from.dtype, [&]<class From>() {
    with_type(to.dtype, [&]<class To>() {
      if (!to.has_dense_rows()) return copy_elements<From, To>(from, to);
      if (from.has_dense_rows()) return copy_rows<From, To>(from, to);
      if (from.col_stride == 0) return fill_rows<From, To>(from, to);
      // A square that is mostly padding costs more than its few elements.
      const int64_t filled = std::min(to.rows, kLanes) * std::min(to.cols, kLanes);
      if (from.row_stride == 1 && 8 * filled > kLanes * kLanes) {
        return copy_transposing<From, To>(from, to);
      }
      copy_elements<From, To>(from, to);
    });
  });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
