// Between 16 and 32 bits.
#pragma once

#include "kernels/arch/vector_types.h"
#include "kernels/inlining.h"

namespace softnpu::kernels::SOFTNPU_ISA {

SOFTNPU_PORTABLE inline Words zero_extend(HalfBits bits) {
  return __builtin_convertvector(bits, Words);
}

SOFTNPU_PORTABLE inline HalfBits high_halves(Words words) {
  return __builtin_convertvector(words >> 16, HalfBits);
}

namespace fp16 {
// fp32 has 13 more bits of fraction, and the bias of its exponent is larger by 112.
inline constexpr int32_t kExtraBits = 13;
inline constexpr int32_t kExtraBias = 112 << 23;
inline constexpr int32_t kSmallestNormal = 0x0400;
inline constexpr int32_t kInfinity = 0x7C00;
inline constexpr int32_t kNaN = 0x7E00;
inline constexpr int32_t kSign = 0x8000;
// The last place of 0.5 in fp32 is 2^-24, which is the step between fp16's subnormals.
inline constexpr float kSubnormalCarrier = 0.5F;
}  // namespace fp16

// Too long to copy into every loop.
SOFTNPU_PORTABLE SOFTNPU_OUT_OF_LINE Vec from_fp16(HalfBits bits) {
  using namespace fp16;
  const Words words = zero_extend(bits);
  const Indices magnitude = Indices(words) & ~kSign;
  const Indices normal = (magnitude << kExtraBits) + kExtraBias;
  const Vec subnormal = Vec(Indices(splat(kSubnormalCarrier)) + magnitude) - kSubnormalCarrier;
  // Twice the extra bias takes the largest exponent to fp32's largest.
  const Indices large = normal + ((magnitude >= kInfinity) & kExtraBias);
  return Vec(Words(magnitude < kSmallestNormal ? Indices(subnormal) : large) | (words & kSign)
                                                                                   << 16);
}

// Rounds to nearest even.
SOFTNPU_PORTABLE SOFTNPU_OUT_OF_LINE HalfBits to_fp16(Vec value) {
  using namespace fp16;
  const Vec magnitude = Vec(Words(value) & 0x7FFFFFFF);
  // 2^16 lands on the bits of infinity.
  const Indices bits = Indices(clamp_max(splat(0x1p16F), magnitude)) - kExtraBias;
  const Indices below_half = ((bits >> kExtraBits) & 1) + ((1 << (kExtraBits - 1)) - 1);
  const Indices normal = (bits + below_half) >> kExtraBits;
  const Indices subnormal =
      Indices(magnitude + kSubnormalCarrier) - Indices(splat(kSubnormalCarrier));
  const Indices rounded = magnitude < 0x1p-14F ? subnormal : normal;
  const Indices is_nan = Indices(magnitude) > 0x7F800000;
  return high_halves(Words(rounded | (is_nan & kNaN)) << 16 | (Words(value) ^ Words(magnitude)));
}

SOFTNPU_PORTABLE inline float from_fp16(uint16_t bits) { return from_fp16(HalfBits{bits})[0]; }
SOFTNPU_PORTABLE inline uint16_t to_fp16(float value) { return to_fp16(Vec{value})[0]; }

}  // namespace softnpu::kernels::SOFTNPU_ISA
