// What every x86-64 processor has. arch/portable/ says what each primitive does.
#pragma once

#include <emmintrin.h>

#include "kernels/arch/vector_types.h"

namespace softnpu::kernels::SOFTNPU_ISA {

inline constexpr int64_t kVectorRegisters = 16;

using Int8Formats = Formats<>;
using BFloat16Formats = Formats<>;

// With a NaN, these instructions give their second operand.
inline Vec clamp_min(Vec value, Vec limit) { return _mm_max_ps(limit, value); }
inline Vec clamp_max(Vec value, Vec limit) { return _mm_min_ps(limit, value); }
inline Vec sqrt(Vec value) { return _mm_sqrt_ps(value); }
inline bool any_nonzero(Vec value) { return _mm_movemask_ps(Vec(value != 0)) != 0; }

inline Words zero_extend(HalfBits bits) {
  return Words(_mm_unpacklo_epi16(_mm_cvtsi64_si128(load_bits<int64_t>(&bits)), __m128i{}));
}

// The packing saturates as signed, and so keeps every bit after a signed shift.
inline HalfBits high_halves(Words words) {
  const __m128i packed = _mm_packs_epi32(__m128i(Indices(words) >> 16), __m128i{});
  return load_bits<HalfBits>(&packed);
}

inline Words multiply_pairs(Words left, Words right) {
  return Words(_mm_madd_epi16(__m128i(left), __m128i(right)));
}

inline Words sign_extend_low_bytes(__m128i bytes) {
  return Words(_mm_srai_epi16(_mm_unpacklo_epi8(bytes, bytes), 8));
}

inline Words load_pairs(const int8_t* from) { return sign_extend_low_bytes(_mm_loadu_si64(from)); }

inline Words zip_pairs(const int8_t* first, const int8_t* second) {
  return sign_extend_low_bytes(_mm_unpacklo_epi8(_mm_cvtsi32_si128(load_bits<int32_t>(first)),
                                                 _mm_cvtsi32_si128(load_bits<int32_t>(second))));
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
