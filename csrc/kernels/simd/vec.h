// The fp32 vector of this build, and its loads and stores in each storage type.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "kernels/matrix.h"

// An inner loop must keep its vectors in registers, so its parts are inlined: one part, or all that
// a function calls. With sanitizers that would take minutes to compile. So would flattening x86's
// baseline vectors, which are loops over an array.
#ifdef __SANITIZE_ADDRESS__
#define SOFTNPU_INLINE
#else
#define SOFTNPU_INLINE __attribute__((always_inline))
#endif
#if defined(__SANITIZE_ADDRESS__) || (defined(__x86_64__) && defined(CPU_CAPABILITY_DEFAULT))
#define SOFTNPU_FLATTEN
#else
#define SOFTNPU_FLATTEN __attribute__((flatten))
#endif

namespace softnpu::kernels::SOFTNPU_ISA {

using Vec = at::vec::Vectorized<float>;
using at::vec::fmadd;
using c10::BFloat16;
using c10::Half;

inline constexpr int64_t kLanes = Vec::size();

// A lane count that is known to be kLanes. A run-time count selects the masked overloads.
struct AllLanes {};

inline Vec load_vec(const float* from, AllLanes /*lanes*/ = {}) { return Vec::loadu(from); }
inline Vec load_vec(const float* from, int64_t lanes) { return Vec::loadu(from, lanes); }
inline void store_vec(float* to, Vec value, AllLanes /*lanes*/ = {}) { value.store(to); }
inline void store_vec(float* to, Vec value, int64_t lanes) {
  value.store(to, static_cast<int>(lanes));
}

template <class T>
concept HalfPrecision = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

// at::vec converts 2 * kLanes half-precision values at a time. These convert kLanes.
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#ifdef CPU_CAPABILITY_AVX512
using HalfBits = __m256i;
using FloatBits = __m512;
#else
using HalfBits = __m128i;
using FloatBits = __m256;
#endif

template <HalfPrecision T>
inline Vec load_vec(const T* from, AllLanes /*lanes*/ = {}) {
  HalfBits bits;
  std::memcpy(&bits, from, sizeof(bits));
  FloatBits widened;
  at::vec::cvt_to_fp32<T>(bits, widened);
  return widened;
}

template <HalfPrecision T>
inline void store_vec(T* to, Vec value, AllLanes /*lanes*/ = {}) {
  const HalfBits bits =
      std::is_same_v<T, Half> ? at::vec::cvtfp32_fp16(value) : at::vec::cvtfp32_bf16(value);
  std::memcpy(static_cast<void*>(to), &bits, sizeof(bits));
}
#else
template <HalfPrecision T>
inline Vec load_vec(const T* from, AllLanes /*lanes*/ = {}) {
  std::array<float, kLanes> widened;
  std::copy_n(from, kLanes, widened.begin());
  return load_vec(widened.data());
}

template <HalfPrecision T>
inline void store_vec(T* to, Vec value, AllLanes /*lanes*/ = {}) {
  std::array<float, kLanes> wide;
  store_vec(wide.data(), value);
  std::copy_n(wide.begin(), kLanes, to);
}
#endif

template <HalfPrecision T>
inline void copy_lanes(const T* from, T* to, int64_t lanes) {
#ifdef CPU_CAPABILITY_AVX512
  const auto mask = static_cast<__mmask16>((1U << lanes) - 1);
  _mm256_mask_storeu_epi16(to, mask, _mm256_maskz_loadu_epi16(mask, from));
#else
  std::copy_n(from, lanes, to);
#endif
}

template <HalfPrecision T>
inline Vec load_vec(const T* from, int64_t lanes) {
#ifdef CPU_CAPABILITY_AVX512
  FloatBits widened;
  at::vec::cvt_to_fp32<T>(_mm256_maskz_loadu_epi16((1U << lanes) - 1, from), widened);
  return widened;
#else
  std::array<T, kLanes> padded{};
  copy_lanes(from, padded.data(), lanes);
  return load_vec(padded.data());
#endif
}

template <HalfPrecision T>
inline void store_vec(T* to, Vec value, int64_t lanes) {
  std::array<T, kLanes> padded;
  store_vec(padded.data(), value);
  copy_lanes(padded.data(), to, lanes);
}

// Stores past the caches, which saves reading the line first. `to` is aligned to a vector, and the
// thread must call finish_streaming() before another one reads.
template <class T>
inline void stream_vec(T* to, Vec value) {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  alignas(64) std::array<T, kLanes> stored;
  store_vec(stored.data(), value);
  if constexpr (sizeof(stored) == 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), std::bit_cast<__m128i>(stored));
  } else if constexpr (sizeof(stored) == 32) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), std::bit_cast<__m256i>(stored));
  } else {
    _mm512_stream_ps(to, value);
  }
#else
  store_vec(to, value);
#endif
}

inline void finish_streaming() {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  _mm_sfence();
#endif
}

// Calls body(index, lanes) for each vector of `count` elements; pass `lanes` to the loads and
// stores.
template <class Body>
SOFTNPU_INLINE inline void for_each_vector(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, AllLanes{});
  if (index < count) body(index, count - index);
}

// Calls body(0) to body(kCount - 1) with constant indices, so that arrays stay in registers.
template <int64_t kCount, class Body>
SOFTNPU_INLINE inline void unroll(const Body& body) {
  [&]<int64_t... kIndex>(std::integer_sequence<int64_t, kIndex...>) SOFTNPU_INLINE {
    (body(std::integral_constant<int64_t, kIndex>{}), ...);
  }(std::make_integer_sequence<int64_t, kCount>{});
}

// Calls body with `value`, which lies in [1, kLargest], as a constant.
template <int64_t kLargest, class Body>
SOFTNPU_INLINE inline void with_constant(int64_t value, const Body& body) {
  unroll<kLargest>([&](auto index) SOFTNPU_INLINE {
    if (value == index + 1) body(std::integral_constant<int64_t, index + 1>{});
  });
}

// Calls body.operator()<T>() with the C++ type of `dtype`.
template <class Body>
SOFTNPU_INLINE inline void with_type(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::f32: return body.template operator()<float>();
    case Dtype::f16: return body.template operator()<Half>();
    case Dtype::bf16: return body.template operator()<BFloat16>();
  }
}

inline Vec select(Vec mask, Vec if_set, Vec if_clear) {
  return Vec::blendv(if_clear, if_set, mask);
}

inline float sum_lanes(Vec value) {
  return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return a + b; }, value);
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
