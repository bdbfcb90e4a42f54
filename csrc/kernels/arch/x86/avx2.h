// AVX2, with FMA and F16C. arch/portable/ says what each primitive does.
#pragma once

#include <immintrin.h>

#include "kernels/arch/vector_types.h"
#include "kernels/arch/x86/f16c.h"

namespace softnpu::kernels::SOFTNPU_ISA {

inline constexpr int64_t kVectorRegisters = 16;

using Int8Formats = Formats<>;
using BFloat16Formats = Formats<>;

inline Vec fmadd(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec clamp_min(Vec value, Vec limit) { return _mm256_max_ps(limit, value); }
inline Vec clamp_max(Vec value, Vec limit) { return _mm256_min_ps(limit, value); }
inline Vec sqrt(Vec value) { return _mm256_sqrt_ps(value); }
inline bool any_nonzero(Vec value) { return _mm256_movemask_ps(Vec(value != 0)) != 0; }

inline Words zero_extend(HalfBits bits) { return Words(_mm256_cvtepu16_epi32(__m128i(bits))); }

inline HalfBits high_halves(Words words) {
  const auto low = __m256i(words >> 16);
  return HalfBits(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

inline Vec from_fp16(HalfBits bits) { return _mm256_cvtph_ps(__m128i(bits)); }
inline HalfBits to_fp16(Vec value) { return HalfBits(_mm256_cvtps_ph(value, kToNearestEven)); }

inline __m256i first_lanes(int64_t lanes) {
  return __m256i(lane_numbers() < static_cast<int32_t>(lanes));
}

inline Vec load_first(const float* from, int64_t lanes) {
  return _mm256_maskload_ps(from, first_lanes(lanes));
}

// Masks cover 32 bits at a time, so the last lane, which may lack a partner, comes by itself.
inline HalfBits load_first(const uint16_t* from, int64_t lanes) {
  const __m128i pairs = _mm_maskload_epi32(reinterpret_cast<const int*>(from),
                                           _mm256_castsi256_si128(first_lanes(lanes >> 1)));
  const auto is_last = HalfBits{0, 1, 2, 3, 4, 5, 6, 7} == static_cast<uint16_t>(lanes - 1);
  return HalfBits(pairs) | (HalfBits(is_last) & from[lanes - 1]);
}

// A masked store is slow on some processors even when every lane is set.
inline void store_first(float* to, Vec value, int64_t lanes) {
  lanes == kLanes ? store_bits(to, value) : _mm256_maskstore_ps(to, first_lanes(lanes), value);
}

inline void stream_bits(void* to, Vec value) { _mm256_stream_ps(static_cast<float*>(to), value); }
inline void stream_bits(void* to, HalfBits value) {
  _mm_stream_si128(static_cast<__m128i*>(to), __m128i(value));
}
inline void finish_streaming() { _mm_sfence(); }

inline Vec gather(const float* from, Indices offsets) {
  return _mm256_i32gather_ps(from, __m256i(offsets), sizeof(float));
}

inline Vec gather_near(const float* from, Indices offsets) {
  const Vec low = _mm256_permutevar8x32_ps(load_bits<Vec>(from), __m256i(offsets));
  const Vec high = _mm256_permutevar8x32_ps(load_bits<Vec>(from + kLanes), __m256i(offsets));
  return offsets > int32_t{kLanes - 1} ? high : low;
}

inline Words multiply_pairs(Words left, Words right) {
  return Words(_mm256_madd_epi16(__m256i(left), __m256i(right)));
}

inline Words load_pairs(const int8_t* from) {
  return Words(_mm256_cvtepi8_epi16(load_bits<__m128i>(from)));
}

inline Words zip_pairs(const int8_t* first, const int8_t* second) {
  return Words(
      _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(_mm_loadu_si64(first), _mm_loadu_si64(second))));
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
