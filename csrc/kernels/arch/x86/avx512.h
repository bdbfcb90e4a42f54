// AVX-512 F, BW, DQ and VL. arch/portable/ says what each primitive does.
#pragma once

#include <immintrin.h>

#include "kernels/arch/vector_types.h"
#include "kernels/arch/x86/avx512_formats.h"
#include "kernels/arch/x86/f16c.h"

namespace softnpu::kernels::SOFTNPU_ISA {

inline constexpr int64_t kVectorRegisters = 32;

using Int8Formats = Formats<Int8Quads>;
using BFloat16Formats = Formats<BFloat16Pairs>;

inline Vec fmadd(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec clamp_min(Vec value, Vec limit) { return _mm512_max_ps(limit, value); }
inline Vec clamp_max(Vec value, Vec limit) { return _mm512_min_ps(limit, value); }
inline Vec sqrt(Vec value) { return _mm512_sqrt_ps(value); }
inline bool any_nonzero(Vec value) { return _mm512_cmpneq_ps_mask(value, Vec{}) != 0; }

// x - floor(x), and value * 2^floor(x). They have no portable form, which would save nothing.
inline Vec above_floor(Vec x) {
  return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
inline Vec times_power_of_two(Vec value, Vec x) { return _mm512_scalef_ps(value, x); }

inline Words zero_extend(HalfBits bits) { return Words(_mm512_cvtepu16_epi32(__m256i(bits))); }
inline HalfBits high_halves(Words words) {
  return HalfBits(_mm512_cvtepi32_epi16(__m512i(words >> 16)));
}
inline Vec from_fp16(HalfBits bits) { return _mm512_cvtph_ps(__m256i(bits)); }
inline HalfBits to_fp16(Vec value) { return HalfBits(_mm512_cvtps_ph(value, kToNearestEven)); }

inline __mmask16 first_lanes(int64_t lanes) { return (1U << lanes) - 1; }

inline Vec load_first(const float* from, int64_t lanes) {
  return _mm512_maskz_loadu_ps(first_lanes(lanes), from);
}
inline HalfBits load_first(const uint16_t* from, int64_t lanes) {
  return HalfBits(_mm256_maskz_loadu_epi16(first_lanes(lanes), from));
}
inline void store_first(float* to, Vec value, int64_t lanes) {
  _mm512_mask_storeu_ps(to, first_lanes(lanes), value);
}
inline void store_first(uint16_t* to, HalfBits value, int64_t lanes) {
  _mm256_mask_storeu_epi16(to, first_lanes(lanes), __m256i(value));
}

inline void stream_bits(void* to, Vec value) { _mm512_stream_ps(static_cast<float*>(to), value); }
inline void stream_bits(void* to, HalfBits value) {
  _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(value));
}
inline void finish_streaming() { _mm_sfence(); }

inline Vec gather(const float* from, Indices offsets) {
  return _mm512_i32gather_ps(__m512i(offsets), from, sizeof(float));
}

inline Vec gather_near(const float* from, Indices offsets) {
  return _mm512_permutex2var_ps(load_bits<Vec>(from), __m512i(offsets),
                                load_bits<Vec>(from + kLanes));
}

inline Words multiply_pairs(Words left, Words right) {
  return Words(_mm512_madd_epi16(__m512i(left), __m512i(right)));
}

inline Words load_pairs(const int8_t* from) {
  return Words(_mm512_cvtepi8_epi16(load_bits<__m256i>(from)));
}

inline Words zip_pairs(const int8_t* first, const int8_t* second) {
  const auto widen = [](const int8_t* from) {
    return Words(_mm512_cvtepi8_epi32(load_bits<__m128i>(from)));
  };
  return (widen(first) & 0xFFFF) | widen(second) << 16;
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
