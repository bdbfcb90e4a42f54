// Every row is resampled at the same positions. So kLanes rows are transposed, which makes each
// position one vector and needs no scatter; rows that are too few for that go one float at a time.
#include "kernels/simd/upsample_taps.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// Positions in a block. Two blocks of vectors fit in L1.
constexpr int32_t kBlock = 256;
// The sums have a spare position at each end, for shares that belong to the next blocks.
constexpr int32_t kSums = kBlock - kLanes;
// Source positions that one thread takes at a time from a group of rows.
constexpr int64_t kSpan = 16L * kSums;

// Works on kLanes rows when V is Vec, and on one when it is float.
template <class V>
class Spreader {
 public:
  explicit Spreader(const LinearResampling& call) : positions_(call) {}

  // Fills the columns `span` of `source`. Each is summed by one thread, in order.
  void fill(const Matrix& source, const Matrix& resampled, Range span) {
    for (auto first = static_cast<int32_t>(span.begin); first < span.end; first += kSums) {
      const auto width = static_cast<int32_t>(std::min<int64_t>(kSums, span.end - first));
      for (int32_t i = 0; i < width + 2; ++i) sums_[i] = V{};
      const int32_t end = positions_.first_reaching(first + width);
      for (int32_t begin = positions_.first_reaching(first - 1); begin < end; begin += kBlock) {
        const int32_t count = std::min(kBlock, end - begin);
        // Short rows are one block, whose taps serve every group.
        if (located_ != std::pair(first, begin)) taps_.locate(positions_, begin, count, first - 1);
        located_ = {first, begin};
        const Matrix block = resampled.col_range({begin, begin + count});
        convert({block, view(grads_.data(), block)});
        spread(count);
      }
      const Matrix block = source.col_range({first, first + width});
      convert({view(&sums_[1], block), block});
    }
  }

 private:
  static Matrix view(V* block, const Matrix& like) {
    return {block, Dtype::f32, like.rows, like.cols, 1, std::is_same_v<V, Vec> ? kLanes : 1};
  }

  // The sums of the two current neighbours stay in registers.
  void spread(int32_t count) {
    int32_t left = taps_.left[0];
    int32_t right = taps_.right[0];
    V to_left{};
    V to_right{};
    for (int32_t i = 0; i < count; ++i) {
      if (taps_.left[i] != left) {
        sums_[left] = sums_[left] + to_left;
        left = taps_.left[i];
        if (left == right) {
          to_left = to_right;
        } else {
          sums_[right] = sums_[right] + to_right;
          to_left = V{};
        }
        right = taps_.right[i];
        to_right = V{};
      }
      to_left = to_left + grads_[i] * (1 - taps_.right_weight[i]);
      to_right = to_right + grads_[i] * taps_.right_weight[i];
    }
    sums_[left] = sums_[left] + to_left;
    sums_[right] = sums_[right] + to_right;
  }

  Positions positions_;
  Taps<kBlock> taps_;
  std::pair<int32_t, int32_t> located_{-1, -1};
  std::array<V, kBlock> sums_;
  std::array<V, kBlock> grads_{};
};

}  // namespace

void upsample_linear_backward(const LinearResampling& call) {
  const Matrix& source = call.source;
  const Matrix& resampled = call.resampled;
  if (source.rows == 0) return;
  const int64_t groups = ceil_div(source.rows, kLanes);
  const int64_t spans = ceil_div(source.cols, kSpan);
  const int64_t patch_elements =
      std::min(source.rows, kLanes) * (source.cols + resampled.cols) / spans;

  // Spans are the outer index, so that a short last group is shared evenly among the threads.
  parallel_for(groups * spans, kResamplingGrain / patch_elements, [&](Range patches) {
    Spreader<Vec> together(call);
    Spreader<float> alone(call);
    for (int64_t patch = patches.begin; patch < patches.end; ++patch) {
      const int64_t first_row = patch % groups * kLanes;
      const Range rows{first_row, std::min(first_row + kLanes, source.rows)};
      const Range span = share_of(source.cols, patch / groups, spans, kLanes);
      if (rows.size() > kLanes / 4) {
        together.fill(source.row_range(rows), resampled.row_range(rows), span);
        continue;
      }
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        alone.fill(source.row_range({row, row + 1}), resampled.row_range({row, row + 1}), span);
      }
    }
  });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
