// Transcendental functions that inline into a loop. They are good to a few units in the last place,
// and pass NaN through.
#pragma once

#include <concepts>

#include "kernels/simd/vec.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// The coefficients go from the highest power down.
SOFTNPU_INLINE inline Vec polynomial(Vec x, float highest, std::same_as<float> auto... rest) {
  Vec sum = splat(highest);
  ((sum = fmadd(sum, x, splat(rest))), ...);
  return sum;
}

// e^x = power * (1 + fraction), where power is 2^round(x / ln 2).
struct ExpParts {
  Vec power;
  Vec fraction;
};

// For x in [-88, 89]. At the two ends `power` is 0 and infinity.
SOFTNPU_INLINE inline ExpParts exp_parts(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits with the exponent's bias.
  const Vec rounder = splat(12582912.F + 127.F);
  const Vec biased = fmadd(x, splat(1.44269504F), rounder);
  const Vec exponent = biased - rounder;
  // ln 2 in two parts, of which the first multiplies exactly.
  const Vec r = fmadd(exponent, splat(2.12194440e-4F), fmadd(exponent, splat(-0.693359375F), x));
  const Vec series = polynomial(r, 1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2);
  return {std::bit_cast<Vec>(Words(biased) << 23), fmadd(series, r * r, r)};
}

// 0 below -87.7 and infinity above 88.3.
SOFTNPU_INLINE inline Vec exp(Vec x) {
  const auto [power, fraction] = exp_parts(clamp(x, -88.F, 89.F));
  return power * (fraction + 1.F);
}

SOFTNPU_INLINE inline Vec sigmoid(Vec x) { return 1.F / (1.F + exp(-x)); }

// Through e^2x - 1, which keeps its relative precision near 0. Beyond 10 the result rounds to 1.
SOFTNPU_INLINE inline Vec tanh(Vec x) {
  const auto [power, fraction] = exp_parts(clamp(x + x, -20.F, 20.F));
  const Vec expm1 = fmadd(power, fraction, power - 1.F);
  return expm1 / (expm1 + 2.F);
}

struct Normal {
  Vec density;
  Vec distribution;
};

// Formula 26.2.17 of Abramowitz and Stegun. The distribution's absolute error is below 2e-7.
SOFTNPU_INLINE inline Normal standard_normal(Vec x) {
  const Vec density = exp(x * x * -0.5F) * 0.3989422804F;
  const Vec t = 1.F / fmadd(abs(x), splat(0.2316419F), splat(1.F));
  const Vec series =
      polynomial(t, 1.330274429F, -1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F);
  const Vec tail = density * series * t;
  return {density, x < 0.F ? tail : 1.F - tail};
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
