// The neighbours of kLanes results usually lie within two vectors of the source, so a permutation
// in registers fetches them. Short rows are joined, to fill the vectors.
#include "kernels/simd/upsample_taps.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// Positions in a block, on either side. The taps and the source take 16 KiB of L1.
constexpr int32_t kBlock = 1024;

class Interpolator {
 public:
  explicit Interpolator(const LinearResampling& call) : positions_(call) {}

  // For whole rows that follow each other in memory, and together fit in a block.
  void fill_joined(const Matrix& source, const Matrix& resampled) {
    if (located_rows_ != source.rows) {
      located_rows_ = source.rows;
      for (int32_t row = 0; row < source.rows; ++row) {
        taps_.locate(positions_, 0, positions_.count, -row * (positions_.last + 1),
                     row * positions_.count);
      }
    }
    interpolate({source.data, source.dtype, 1, source.rows * source.cols},
                {resampled.data, resampled.dtype, 1, resampled.rows * resampled.cols});
  }

  // For the columns `span` of one row.
  void fill_span(const Matrix& source, const Matrix& resampled, Range span) {
    for (auto begin = static_cast<int32_t>(span.begin); begin < span.end;) {
      const int32_t origin = positions_.left_of(begin);
      auto count = static_cast<int32_t>(span.end - begin);
      while (positions_.left_of(begin + count - 1) + 2 - origin > kBlock) count = (count + 1) / 2;
      taps_.locate(positions_, begin, count, origin);
      interpolate(source.col_range({origin, origin + taps_.right[count - 1] + 1}),
                  resampled.col_range({begin, begin + count}));
      begin += count;
    }
  }

 private:
  void interpolate(const Matrix& source, const Matrix& resampled) {
    convert({source, fp32_matrix(source_.data(), 1, source.cols, 0)});
    with_type(resampled.dtype, [&]<class T>() {
      T* out = resampled.at<T>(0);
      for_each_vector(resampled.cols, [&](int64_t i, auto lanes) SOFTNPU_INLINE {
        const int32_t first = taps_.left[i];
        const bool near = taps_.right[i + kLanes - 1] - first < 2 * kLanes;
        const auto fetch = [&](const int32_t* positions) SOFTNPU_INLINE {
          const Indices offsets = load_bits<Indices>(positions) - first;
          return near ? gather_near(&source_[first], offsets) : gather(&source_[first], offsets);
        };
        const Vec weight = load_vec(&taps_.right_weight[i]);
        store_vec(out + i,
                  fmadd(fetch(&taps_.left[i]), 1.F - weight, fetch(&taps_.right[i]) * weight),
                  lanes);
      });
    });
  }

  Positions positions_;
  Taps<kBlock> taps_;
  int64_t located_rows_ = 0;
  std::array<float, kBlock + 2 * kLanes> source_{};
};

}  // namespace

void upsample_linear(const LinearResampling& call) {
  const Matrix& source = call.source;
  const Matrix& resampled = call.resampled;
  const int64_t widest = std::max(source.cols, resampled.cols);
  const bool joined =
      widest <= kBlock && source.has_dense_rows() && source.row_stride == source.cols;
  const int64_t height = joined ? kBlock / widest : 1;
  const int64_t spans = ceil_div(resampled.cols, kBlock);
  const int64_t patch_elements = height * (source.cols + resampled.cols) / spans;

  parallel_for(ceil_div(source.rows, height) * spans, kResamplingGrain / patch_elements,
               [&](Range patches) {
                 Interpolator interpolator(call);
                 for (int64_t patch = patches.begin; patch < patches.end; ++patch) {
                   const int64_t first_row = patch / spans * height;
                   const Range rows{first_row, std::min(first_row + height, source.rows)};
                   if (joined) {
                     interpolator.fill_joined(source.row_range(rows), resampled.row_range(rows));
                   } else {
                     interpolator.fill_span(source.row_range(rows), resampled.row_range(rows),
                                            share_of(resampled.cols, patch % spans, spans, kLanes));
                   }
                 }
               });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
