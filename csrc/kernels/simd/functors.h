// The pointwise functions. Each is written once, on fp32 vectors, and takes the same side of a
// boundary or a NaN as PyTorch's CPU kernel.
#pragma once

#include "kernels/pointwise.h"
#include "kernels/simd/math.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// The constants of a call, in every lane.
struct Functor {
  Vec first;
  Vec second;
};

// In the sums, `first` scales the second operand. Where that operand is a number, it is `second`.
struct Add : Functor {
  Vec operator()(Vec a, Vec b) const { return fmadd(b, first, a); }
};

struct AddNumber : Functor {
  Vec operator()(Vec a) const { return fmadd(second, first, a); }
};

struct Subtract : Functor {
  Vec operator()(Vec a, Vec b) const { return fmadd(b, first.neg(), a); }
};

struct SubtractNumber : Functor {
  Vec operator()(Vec a) const { return fmadd(second, first.neg(), a); }
};

struct Multiply : Functor {
  Vec operator()(Vec a, Vec b) const { return a * b; }
};

struct MultiplyByNumber : Functor {
  Vec operator()(Vec a) const { return a * second; }
};

struct Divide : Functor {
  Vec operator()(Vec a, Vec b) const { return a / b; }
};

struct DivideByNumber : Functor {
  Vec operator()(Vec a) const { return a / second; }
};

struct Negate : Functor {
  Vec operator()(Vec x) const { return x.neg(); }
};

struct SquareRoot : Functor {
  Vec operator()(Vec x) const { return x.sqrt(); }
};

struct AddProduct : Functor {
  Vec operator()(Vec a, Vec b, Vec c) const { return fmadd(first * b, c, a); }
};

struct AddQuotient : Functor {
  Vec operator()(Vec a, Vec b, Vec c) const { return a + first * b / c; }
};

// first: the weight of `end`. Starting from the nearer point makes both ends exact.
struct Interpolate : Functor {
  Vec operator()(Vec start, Vec end) const {
    const Vec near_start = first.abs() < Vec(0.5F);
    return fmadd(select(near_start, first, first - Vec(1.F)), end - start,
                 select(near_start, start, end));
  }
};

struct Relu : Functor {
  Vec operator()(Vec x) const { return at::vec::clamp_min(x, Vec(0.F)); }
};

struct Hardsigmoid : Functor {
  Vec operator()(Vec x) const {
    return at::vec::clamp(x + Vec(3.F), Vec(0.F), Vec(6.F)) / Vec(6.F);
  }
};

struct HardsigmoidBackward : Functor {
  Vec operator()(Vec grad, Vec x) const { return (grad * Vec(1.F / 6)) & (x.abs() < Vec(3.F)); }
};

// first: the negative slope.
struct LeakyRelu : Functor {
  Vec operator()(Vec x) const { return select(x > Vec(0.F), x, x * first); }
};

struct LeakyReluBackward : Functor {
  Vec operator()(Vec x, Vec grad) const { return select(x > Vec(0.F), grad, grad * first); }
};

// e^-x, for a sigmoid. AVX-512 halves its cost, for a relative error of about (1 + |x|) * 1e-7:
// that grows only where the sigmoid is all but 0 or 1.
SOFTNPU_INLINE inline Vec odds_against(Vec x) {
#ifdef CPU_CAPABILITY_AVX512
  const Vec exponent = x * Vec(-1.44269504F);
  const Vec fraction = _mm512_reduce_ps(exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  // The minimax polynomial for 2^fraction on [0, 1].
  Vec power(0.00186713098F);
  for (const float coefficient : {0.00901702791F, 0.0557999164F, 0.240164444F, 0.693151295F, 1.F}) {
    power = fmadd(power, fraction, Vec(coefficient));
  }
  return _mm512_scalef_ps(power, exponent);
#else
  return exp(x.neg());
#endif
}

// An activation and its derivative, which share most of their work.
struct Tangent {
  Vec value;
  Vec slope;
};

template <class Activation>
struct ChainRule : Functor {
  Vec operator()(Vec grad, Vec x) const { return grad * Activation::tangent(x).slope; }
};

struct Silu : Functor {
  Vec operator()(Vec x) const { return x / (Vec(1.F) + odds_against(x)); }
  static Tangent tangent(Vec x) {
    const Vec gate = Vec(1.F) / (Vec(1.F) + odds_against(x));
    return {x * gate, gate * fmadd(x, Vec(1.F) - gate, Vec(1.F))};
  }
};
using SiluBackward = ChainRule<Silu>;

// first: the steepness of the sigmoid.
struct Swish : Functor {
  Vec operator()(Vec x) const { return x / (Vec(1.F) + odds_against(x * first)); }
};

struct SwishBackward : Functor {
  Vec operator()(Vec grad, Vec x) const { return grad * Silu::tangent(x * first).slope; }
};

struct Gelu : Functor {
  Vec operator()(Vec x) const { return tangent(x).value; }
  static Tangent tangent(Vec x) {
    const auto [density, distribution] = standard_normal(x);
    return {x * distribution, fmadd(x, density, distribution)};
  }
};
using GeluBackward = ChainRule<Gelu>;

// (1 + tanh(u)) / 2 is sigmoid(2u), where 2u = x * (kLinear + kCubic * x^2).
struct TanhGelu : Functor {
  static constexpr float kLinear = 1.5957691216F;
  static constexpr float kCubic = kLinear * 0.044715F;

  static Vec argument(Vec x) { return x * fmadd(x * x, Vec(kCubic), Vec(kLinear)); }
  Vec operator()(Vec x) const { return x / (Vec(1.F) + odds_against(argument(x))); }
  static Tangent tangent(Vec x) {
    // The gate and its complement, each without cancellation.
    const Vec odds = odds_against(argument(x).abs());
    const Vec larger = Vec(1.F) / (Vec(1.F) + odds);
    const Vec smaller = odds * larger;
    const Vec gate = select(x < Vec(0.F), smaller, larger);
    const Vec steepness = fmadd(x * x, Vec(3 * kCubic), Vec(kLinear));
    return {x * gate, fmadd(larger * smaller * x, steepness, gate)};
  }
};
using TanhGeluBackward = ChainRule<TanhGelu>;

}  // namespace softnpu::kernels::SOFTNPU_ISA
