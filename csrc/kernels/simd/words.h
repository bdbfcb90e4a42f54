// Instructions that multiply the narrow numbers in two 32-bit words, and add them all to one sum.
// A word holds neighbours along the depth of a product. Between steps, words travel as fp32
// matrices, which `convert` moves without changing a bit.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "kernels/simd/vec.h"

namespace softnpu::kernels::SOFTNPU_ISA {

#ifdef CPU_CAPABILITY_AVX512
inline constexpr int64_t kWordLanes = 16;
#elif defined(CPU_CAPABILITY_AVX2)
inline constexpr int64_t kWordLanes = 8;
#else
inline constexpr int64_t kWordLanes = 4;
#endif

// Unsigned, so that integer sums wrap.
using Words = uint32_t __attribute__((vector_size(4 * kWordLanes)));
using SignedWords = int32_t __attribute__((vector_size(4 * kWordLanes)));
using FloatWords = float __attribute__((vector_size(4 * kWordLanes)));

template <class T = Words>
inline T load_bits(const void* from) {
  T bits;
  std::memcpy(&bits, from, sizeof(bits));
  return bits;
}

template <class T>
inline void store_bits(void* to, T bits) {
  std::memcpy(to, &bits, sizeof(bits));
}

// Each format has a `Value` in memory, which becomes a `Field` of a word. `kRightShift` is added to
// the values of the right operand.

// int8 widened to int16. The instruction for bytes, pmaddubsw, would saturate.
struct Int16Pairs {
  using Value = int8_t;
  using Field = int16_t;
  static constexpr int kRightShift = 0;

  static Words add(Words a, Words b) { return a + b; }

  static Words multiply_add(Words left, Words right, Words sums) {
#ifdef CPU_CAPABILITY_AVX512
    return sums + Words(_mm512_madd_epi16(__m512i(left), __m512i(right)));
#elif defined(CPU_CAPABILITY_AVX2)
    return sums + Words(_mm256_madd_epi16(__m256i(left), __m256i(right)));
#elif defined(__x86_64__)
    return sums + Words(_mm_madd_epi16(__m128i(left), __m128i(right)));
#else
    const auto high = [](Words words) { return SignedWords(words) >> 16; };
    return sums + Words(high(left) * high(right) + high(left << 16) * high(right << 16));
#endif
  }

  static Words load_right(const Value* from) {
#ifdef CPU_CAPABILITY_AVX512
    return Words(_mm512_cvtepi8_epi16(load_bits<__m256i>(from)));
#elif defined(CPU_CAPABILITY_AVX2)
    return Words(_mm256_cvtepi8_epi16(load_bits<__m128i>(from)));
#else
    using Values = Value __attribute__((vector_size(2 * kWordLanes)));
    using Fields = Field __attribute__((vector_size(4 * kWordLanes)));
    return Words(__builtin_convertvector(load_bits<Values>(from), Fields));
#endif
  }

#ifdef CPU_CAPABILITY_AVX2
  // A panel is too narrow for the compiler to vectorise this well.
  static Words interleave(const Value* first, const Value* second) {
    return Words(
        _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(_mm_loadu_si64(first), _mm_loadu_si64(second))));
  }
#endif
};

// These two are in assembly because the build may not assume them: callers ask the processor first.
#ifdef CPU_CAPABILITY_AVX512
// The instruction takes one operand as unsigned, hence the shift.
struct Int8Quads {
  using Value = int8_t;
  using Field = int8_t;
  static constexpr int kRightShift = 128;

  static Words add(Words a, Words b) { return a + b; }

  static Words multiply_add(Words left, Words right, Words sums) {
    asm("vpdpbusd %1, %2, %0" : "+v"(sums) : "v"(left), "v"(right));
    return sums;
  }

  static Words load_right(const Value* from) { return load_bits(from) ^ 0x80808080U; }
};

struct BFloat16Pairs {
  using Value = uint16_t;
  using Field = uint16_t;
  static constexpr int kRightShift = 0;

  static Words add(Words a, Words b) { return Words(FloatWords(a) + FloatWords(b)); }

  static Words multiply_add(Words left, Words right, Words sums) {
    asm("vdpbf16ps %1, %2, %0" : "+v"(sums) : "v"(left), "v"(right));
    return sums;
  }
};
#endif

template <class Format>
inline constexpr int64_t kPerWord = 4 / sizeof(typename Format::Field);

// Part of an operand: lines (rows on the left, columns on the right) that run along the depth.
// One of the strides is 1.
template <class Format>
struct Lines {
  using Value = Format::Value;
  using Field = Format::Field;
  static constexpr int64_t kFields = kPerWord<Format>;

  const Value* data;
  int64_t count;
  int64_t depth;
  int64_t line_stride;
  int64_t depth_stride;

  int64_t words() const { return ceil_div(depth, kFields); }
  const Value* line(int64_t index) const { return data + index * line_stride; }

  Lines part(Range lines, Range depths) const {
    return {line(lines.begin) + depths.begin * depth_stride, lines.size(), depths.size(),
            line_stride, depth_stride};
  }

  // For a depth stride of 1. Each row of `to` gets a line, and then zeros to its end.
  template <int kShift>
  void copy_to(const Matrix& to) const {
    const int64_t length = depth;
    for (int64_t i = 0; i < count; ++i) {
      const Value* __restrict from = line(i);
      auto* __restrict fields = reinterpret_cast<Field*>(to.at(i));
      for (int64_t k = 0; k < length; ++k) fields[k] = static_cast<Field>(from[k] + kShift);
      std::fill(fields + length, fields + to.cols * kFields, 0);
    }
  }

  // For a line stride of 1. Writes word `word` of every line, side by side.
  template <int kShift>
  SOFTNPU_INLINE void interleave_to(int64_t word, float* to) const {
    const Value* __restrict from = data + word * kFields * depth_stride;
    const int64_t stride = depth_stride;
    const int64_t length = count;
    const int64_t left = depth - word * kFields;
    if constexpr (requires { Format::interleave(from, from); }) {
      if (left >= kFields && length % kWordLanes == 0) {
        for (int64_t i = 0; i < length; i += kWordLanes)
          store_bits(to + i, Format::interleave(from + i, from + stride + i));
        return;
      }
    }
    const auto write = [&](auto fields) SOFTNPU_INLINE {
#pragma GCC ivdep
      for (int64_t i = 0; i < length; ++i) {
        uint32_t bits = 0;
        for (int64_t k = 0; k < fields; ++k) {
          const auto field =
              static_cast<std::make_unsigned_t<Field>>(from[k * stride + i] + kShift);
          bits |= uint32_t{field} << (k * 32 / kFields);
        }
        store_bits(to + i, bits);
      }
    };
    left >= kFields ? write(std::integral_constant<int64_t, kFields>{}) : write(left);
  }
};

}  // namespace softnpu::kernels::SOFTNPU_ISA
