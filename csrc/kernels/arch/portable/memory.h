// Loads and stores of other than one whole vector.
#pragma once

#include <cstring>

#include "kernels/arch/vector_types.h"
#include "kernels/inlining.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// The first `lanes` lanes, from 1 to kLanes. No other byte is touched, and other lanes load as
// zero. Ends of rows are many in the code and few in time, so these stay out of line.
template <class V, class Lane>
SOFTNPU_OUT_OF_LINE V load_lanes(const Lane* from, int64_t lanes) {
  V value{};
  for (int64_t lane = 0; lane < lanes; ++lane) value[lane] = load_bits<Lane>(from + lane);
  return value;
}

template <class Lane, class V>
SOFTNPU_OUT_OF_LINE void store_first(Lane* to, V value, int64_t lanes) {
  std::memcpy(to, &value, lanes * sizeof(Lane));
}

SOFTNPU_PORTABLE inline Vec load_first(const float* from, int64_t lanes) {
  return load_lanes<Vec>(from, lanes);
}
SOFTNPU_PORTABLE inline HalfBits load_first(const uint16_t* from, int64_t lanes) {
  return load_lanes<HalfBits>(from, lanes);
}

// Stores past the caches, which saves reading the line first. `to` is aligned to `value`, and the
// thread must call finish_streaming() before another one reads.
SOFTNPU_PORTABLE inline void stream_bits(void* to, Vec value) { store_bits(to, value); }
SOFTNPU_PORTABLE inline void stream_bits(void* to, HalfBits value) { store_bits(to, value); }
SOFTNPU_PORTABLE inline void finish_streaming() {}

// from[offsets]
SOFTNPU_PORTABLE inline Vec gather(const float* from, Indices offsets) {
  Vec value{};
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = from[offsets[lane]];
  return value;
}

// The same for offsets below 2 * kLanes. It may read all of those elements.
SOFTNPU_PORTABLE inline Vec gather_near(const float* from, Indices offsets) {
  return gather(from, offsets);
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
