// The vectors of one build: the compiler's own, as wide as a register. Arithmetic, comparisons,
// `?:` and `[]` work lane by lane, and a scalar operand stands for every lane. A cast keeps the
// bits.
#pragma once

#include <cstdint>
#include <utility>

namespace softnpu::kernels::SOFTNPU_ISA {

inline constexpr int64_t kLanes = SOFTNPU_VECTOR_BYTES / 4;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Indices = int32_t __attribute__((vector_size(4 * kLanes)));
// Unsigned, so that integer sums wrap.
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
// A Vec as it is stored in either half precision.
using HalfBits = uint16_t __attribute__((vector_size(2 * kLanes)));

// A T at any address, among objects of any type. Through memcpy, GCC would move floats as bytes.
template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T bits;
};

template <class T = Words>
inline T load_bits(const void* from) {
  return static_cast<const Unaligned<T>*>(from)->bits;
}

template <class T>
inline void store_bits(void* to, T bits) {
  static_cast<Unaligned<T>*>(to)->bits = bits;
}

// Subtracting zero changes nothing, not even the sign of a zero.
inline Vec splat(float value) { return value - Vec{}; }

inline Indices lane_numbers() {
  return []<int32_t... kLane>(std::integer_sequence<int32_t, kLane...>) {
    return Indices{kLane...};
  }(std::make_integer_sequence<int32_t, kLanes>{});
}

// A list of the formats of simd/words.h, best first. Each says whether it is `available()`.
template <class... Format>
struct Formats {};

// Marks a primitive's portable form. As a template, it yields to an instruction set's plain
// function.
#define SOFTNPU_PORTABLE template <class = void>

}  // namespace softnpu::kernels::SOFTNPU_ISA
