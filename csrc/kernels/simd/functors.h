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

}  // namespace softnpu::kernels::SOFTNPU_ISA
