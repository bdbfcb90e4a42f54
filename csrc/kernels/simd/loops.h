// The loops that inner loops are made of.
#pragma once

#include <type_traits>
#include <utility>

#include "kernels/arch/arch.h"
#include "kernels/inlining.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// A lane count that is known to be kLanes. A run-time count selects the masked overloads.
struct AllLanes {};

// Calls body(index, lanes) for each vector of `count` elements; pass `lanes` to the loads and
// stores.
template <class Body>
SOFTNPU_INLINE inline void for_each_vector(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, AllLanes{});
  if (index < count) body(index, count - index);
}

// Calls body(0) to body(kCount - 1) in straight code, so that arrays stay in registers. The
// optimiser makes the copies, several times faster than a template would.
template <int64_t kCount, class Body>
SOFTNPU_INLINE inline void unroll(const Body& body) {
  static_assert(kCount <= 32);
#pragma GCC unroll 32
  for (int64_t index = 0; index < kCount; ++index) body(index);
}

// Returns function(argument(0), ..., argument(kCount - 1)).
template <int64_t kCount, class Function, class Argument>
SOFTNPU_INLINE inline auto call_with(const Function& function, const Argument& argument) {
  static_assert(kCount >= 1 && kCount <= 3);
  if constexpr (kCount == 1) return function(argument(0));
  if constexpr (kCount == 2) return function(argument(0), argument(1));
  if constexpr (kCount == 3) return function(argument(0), argument(1), argument(2));
}

// Calls body with `value`, which lies in [1, kLargest], as a constant.
template <int64_t kLargest, class Body>
SOFTNPU_INLINE inline void with_constant(int64_t value, const Body& body) {
  if (value == kLargest) return body(std::integral_constant<int64_t, kLargest>{});
  if constexpr (kLargest > 1) with_constant<kLargest - 1>(value, body);
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
