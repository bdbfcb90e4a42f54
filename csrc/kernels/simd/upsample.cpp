// Every row is resampled at the same positions. So kLanes rows are transposed, which makes each
// position one vector and needs no gather; rows that are too few for that go one float at a time.
#include "kernels/upsample.h"

#include <cmath>

#include "kernels/simd/vec.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// Positions in a block. Two blocks of vectors fit in L1.
constexpr int32_t kBlock = 256;
// Positions that one thread takes at a time from a group of rows.
constexpr int64_t kSpan = 16L * kBlock;
constexpr int64_t kThreadGrain = 1 << 13;

// A resampled position lies between the source position `left_of` it and the next.
struct Positions {
  float step;
  float shift;
  int32_t last;   // source position
  int32_t count;  // of resampled positions
  bool copies;

  explicit Positions(const LinearResampling& call)
      : step(call.step),
        shift(call.align_corners ? 0.F : 0.5F),
        last(static_cast<int32_t>(call.source.cols - 1)),
        count(static_cast<int32_t>(call.resampled.cols)),
        copies(call.source.cols == call.resampled.cols) {
    // As in PyTorch, equal widths copy, whatever the scale factor was.
    if (copies) step = 1;
  }

  // In fp32 with one rounding, as on the CPU: in a long row another order would move the weights.
  float source_of(int32_t position) const {
    const float source = std::fma(step, static_cast<float>(position) + shift, -shift);
    return std::min(std::max(source, 0.F), static_cast<float>(kMaxResampledWidth));
  }

  int32_t left_of(int32_t position) const {
    return std::min(static_cast<int32_t>(source_of(position)), last);
  }

  // The first resampled position whose left neighbour is at least `left`.
  int32_t first_reaching(int32_t left) const {
    if (left <= 0) return 0;
    if (left > last) return count;
    int32_t low = 0;
    for (int32_t high = count; low < high;) {
      const int32_t middle = low + (high - low) / 2;
      const bool before = left_of(middle) < left;
      low = before ? middle + 1 : low;
      high = before ? high : middle;
    }
    return low;
  }
};

// The neighbours of `count` resampled positions from `begin`, counted from source position
// `origin`.
struct Taps {
  std::array<int32_t, kBlock> left;
  std::array<int32_t, kBlock> right;
  std::array<float, kBlock> right_weight;

  void locate(const Positions positions, int32_t begin, int32_t count, int32_t origin) {
    const int32_t reach = positions.copies ? 0 : 1;
    for (int32_t i = 0; i < count; ++i) {
      const int32_t neighbour = positions.left_of(begin + i);
      const float distance = positions.source_of(begin + i) - static_cast<float>(neighbour);
      left[i] = neighbour - origin;
      right[i] = std::min(neighbour + reach, positions.last) - origin;
      right_weight[i] = std::min(std::max(distance, 0.F), 1.F);
    }
  }
};

// Works on kLanes rows when V is Vec, and on one when it is float.
template <class V>
class Resampler {
 public:
  explicit Resampler(const LinearResampling& call) : positions_(call) {}

  // Fills the columns `span` of `resampled`.
  void forward(const Matrix& source, const Matrix& resampled, Range span) {
    for (auto begin = static_cast<int32_t>(span.begin); begin < span.end;) {
      const int32_t origin = positions_.left_of(begin);
      auto count = static_cast<int32_t>(std::min<int64_t>(kBlock, span.end - begin));
      while (positions_.left_of(begin + count - 1) + 2 - origin > kBlock) count = (count + 1) / 2;
      taps_.locate(positions_, begin, count, origin);

      read(source.col_range({origin, origin + taps_.right[count - 1] + 1}), source_.data());
      for (int32_t i = 0; i < count; ++i) {
        const float weight = taps_.right_weight[i];
        resampled_[i] =
            source_[taps_.left[i]] * V(1 - weight) + source_[taps_.right[i]] * V(weight);
      }
      write(resampled_.data(), resampled.col_range({begin, begin + count}));
      begin += count;
    }
  }

  // Fills the columns `span` of `source`. Each is summed by one thread, in order.
  void backward(const Matrix& source, const Matrix& resampled, Range span) {
    for (auto first = static_cast<int32_t>(span.begin); first < span.end; first += kBlock - 2) {
      // The sums have a spare position at each end, for shares that belong to the next blocks.
      const auto width = static_cast<int32_t>(std::min<int64_t>(kBlock - 2, span.end - first));
      std::fill_n(source_.begin(), width + 2, V(0.F));
      const int32_t end = positions_.first_reaching(first + width);
      for (int32_t begin = positions_.first_reaching(first - 1); begin < end; begin += kBlock) {
        const int32_t count = std::min(kBlock, end - begin);
        taps_.locate(positions_, begin, count, first - 1);
        read(resampled.col_range({begin, begin + count}), resampled_.data());
        spread(count);
      }
      write(&source_[1], source.col_range({first, first + width}));
    }
  }

 private:
  static Matrix view(V* block, const Matrix& like) {
    return {block, Dtype::f32, like.rows, like.cols, 1, std::is_same_v<V, Vec> ? kLanes : 1};
  }
  static void read(const Matrix& from, V* block) { convert({from, view(block, from)}); }
  static void write(V* block, const Matrix& to) { convert({view(block, to), to}); }

  void spread(int32_t count) {
    for (int32_t i = 0; i < count;) {
      // Positions with the same neighbours are summed in registers.
      const int32_t left = taps_.left[i];
      const int32_t right = taps_.right[i];
      V to_left(0.F);
      V to_right(0.F);
      for (; i < count && taps_.left[i] == left; ++i) {
        to_left = to_left + resampled_[i] * V(1 - taps_.right_weight[i]);
        to_right = to_right + resampled_[i] * V(taps_.right_weight[i]);
      }
      source_[left] = source_[left] + to_left;
      source_[right] = source_[right] + to_right;
    }
  }

  Positions positions_;
  Taps taps_;
  std::array<V, kBlock> source_;
  std::array<V, kBlock> resampled_;
};

// Calls body(resampler, source, resampled, span) to cover every row, and `width` columns.
template <class Body>
void for_each_patch(const LinearResampling& call, int64_t width, const Body& body) {
  const int64_t rows = call.source.rows;
  const int64_t spans = ceil_div(width, kSpan);
  const int64_t patches = ceil_div(rows, kLanes) * spans;
  const int64_t elements = rows * (call.source.cols + call.resampled.cols);
  if (patches == 0) return;
  parallel_for(patches, ceil_div(kThreadGrain * patches, elements), [&](Range range) {
    Resampler<Vec> together(call);
    Resampler<float> alone(call);
    for (int64_t patch = range.begin; patch < range.end; ++patch) {
      const int64_t first_row = patch / spans * kLanes;
      const Range group{first_row, std::min(first_row + kLanes, rows)};
      const Range span = share_of(width, patch % spans, spans, kLanes);
      if (group.size() > kLanes / 4) {
        body(together, call.source.row_range(group), call.resampled.row_range(group), span);
        continue;
      }
      for (int64_t row = group.begin; row < group.end; ++row) {
        body(alone, call.source.row_range({row, row + 1}), call.resampled.row_range({row, row + 1}),
             span);
      }
    }
  });
}

}  // namespace

void upsample_linear(const LinearResampling& call) {
  for_each_patch(call, call.resampled.cols,
                 [](auto& resampler, const auto&... patch) { resampler.forward(patch...); });
}

void upsample_linear_backward(const LinearResampling& call) {
  for_each_patch(call, call.source.cols,
                 [](auto& resampler, const auto&... patch) { resampler.backward(patch...); });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
