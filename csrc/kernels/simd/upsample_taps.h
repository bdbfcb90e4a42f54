// Where each resampled position takes its value from.
#pragma once

#include <cmath>

#include "kernels/simd/vec.h"
#include "kernels/upsample.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// Elements, read or written, that pay for waking a thread.
inline constexpr int64_t kResamplingGrain = 1 << 13;

// A resampled position lies between the source position `left_of` it and the next.
struct Positions {
  bool copies;  // as in PyTorch, equal widths copy, whatever the scale factor was
  float step;
  float shift;
  int32_t last;   // source position
  int32_t count;  // of resampled positions

  explicit Positions(const LinearResampling& call)
      : copies(call.source.cols == call.resampled.cols),
        step(copies ? 1 : call.step),
        shift(call.align_corners ? 0.F : 0.5F),
        last(static_cast<int32_t>(call.source.cols - 1)),
        count(static_cast<int32_t>(call.resampled.cols)) {}

  // The same operations as the CPU kernel's: in a long row, others would move the weights.
  Vec source_of(Indices positions) const {
    const Vec source = fmadd(splat(step), to_floats(positions) + shift, splat(-shift));
    return clamp(source, 0, static_cast<float>(kMaxResampledWidth));
  }

  Indices left_of(Vec source) const { return minimum(truncate(source), last); }

  int32_t left_of(int32_t position) const { return left_of(source_of(Indices{position}))[0]; }

  // The first resampled position whose left neighbour is at least `left`.
  int32_t first_reaching(int32_t left) const {
    if (left <= 0) return 0;
    if (left > last || step == 0) return count;
    const double estimate = (left + static_cast<double>(shift)) / step - shift;
    auto position = static_cast<int32_t>(std::clamp<double>(std::ceil(estimate), 0, count));
    while (position > 0 && left_of(position - 1) >= left) --position;
    while (position < count && left_of(position) < left) ++position;
    return position;
  }
};

// The neighbours of a block of resampled positions.
template <int32_t kCapacity>
struct Taps {
  std::array<int32_t, kCapacity + 2 * kLanes> left;
  std::array<int32_t, kCapacity + 2 * kLanes> right;
  std::array<float, kCapacity + 2 * kLanes> right_weight;

  // Fills `count` entries from `slot` on, for the positions from `begin`, with source positions
  // counted from `origin`. The last entry is repeated to the end of its vector.
  void locate(const Positions positions, int32_t begin, int32_t count, int32_t origin,
              int32_t slot = 0) {
    const int32_t reach = positions.copies ? 0 : 1;
    for (int32_t i = 0; i < count + (slot % kLanes == 0 ? 0 : kLanes - 1); i += kLanes) {
      const Vec source =
          positions.source_of(minimum(lane_numbers() + (begin + i), begin + count - 1));
      const Indices neighbour = positions.left_of(source);
      store_bits(&left[slot + i], neighbour - origin);
      store_bits(&right[slot + i], minimum(neighbour + reach, positions.last) - origin);
      store_vec(&right_weight[slot + i], clamp(source - to_floats(neighbour), 0, 1));
    }
  }
};

}  // namespace softnpu::kernels::SOFTNPU_ISA
