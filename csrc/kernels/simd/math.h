// Transcendental functions that inline into a loop. They are good to a few units in the last place,
// and pass NaN through.
#pragma once

#include "kernels/simd/vec.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// e^x = power * (1 + fraction), where power is 2^round(x / ln 2).
struct ExpParts {
  Vec power;
  Vec fraction;
};

// For x in [-88, 89]. At the two ends `power` is 0 and infinity.
SOFTNPU_INLINE inline ExpParts exp_parts(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits with the exponent's bias.
  const Vec rounder(12582912.F + 127.F);
  const Vec biased = fmadd(x, Vec(1.44269504F), rounder);
  const Vec exponent = biased - rounder;
  // ln 2 in two parts, of which the first multiplies exactly.
  const Vec r = fmadd(exponent, Vec(2.12194440e-4F), fmadd(exponent, Vec(-0.693359375F), x));
  Vec series(1.F / 5040);
  for (const float coefficient : {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2}) {
    series = fmadd(series, r, Vec(coefficient));
  }
  const auto power = at::vec::cast<int32_t>(biased) << at::vec::Vectorized<int32_t>(23);
  return {at::vec::cast<float>(power), fmadd(series, r * r, r)};
}

// 0 below -87.7 and infinity above 88.3.
SOFTNPU_INLINE inline Vec exp(Vec x) {
  const auto [power, fraction] = exp_parts(at::vec::clamp(x, Vec(-88.F), Vec(89.F)));
  return power * (fraction + Vec(1.F));
}

SOFTNPU_INLINE inline Vec sigmoid(Vec x) { return Vec(1.F) / (Vec(1.F) + exp(x.neg())); }

// Through e^2x - 1, which keeps its relative precision near 0. Beyond 10 the result rounds to 1.
SOFTNPU_INLINE inline Vec tanh(Vec x) {
  const auto [power, fraction] = exp_parts(at::vec::clamp(x + x, Vec(-20.F), Vec(20.F)));
  const Vec expm1 = fmadd(power, fraction, power - Vec(1.F));
  return expm1 / (expm1 + Vec(2.F));
}

struct Normal {
  Vec density;
  Vec distribution;
};

// Formula 26.2.17 of Abramowitz and Stegun. The distribution's absolute error is below 2e-7.
SOFTNPU_INLINE inline Normal standard_normal(Vec x) {
  const Vec density = exp(x * x * Vec(-0.5F)) * Vec(0.3989422804F);
  const Vec t = Vec(1.F) / fmadd(x.abs(), Vec(0.2316419F), Vec(1.F));
  Vec series(1.330274429F);
  for (const float coefficient : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
    series = fmadd(series, t, Vec(coefficient));
  }
  const Vec tail = density * series * t;
  return {density, select(x < Vec(0.F), tail, Vec(1.F) - tail)};
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
