// Serves an ATen operator with a pointwise function. The operator's tensors are the function's
// operands and its scalars the constants, both in the schema's order.
#pragma once

#include <torch/library.h>

#include "bridge/run_on_host.h"
#include "ops/shared/pointwise.h"

namespace softnpu::ops {

inline bool is_real(const at::Scalar& scalar) {
  return scalar.isFloatingPoint() || scalar.isIntegral(/*includeBool=*/false);
}

// Returns a new tensor, or writes to `self` if the operator returns a reference.
template <class Result, class Self>
Result map_as(kernels::Function function, Self& self, Operands operands,
              kernels::Constants constants) {
  if constexpr (std::is_reference_v<Result>) {
    map_in_place(function, operands, constants);
    return self;
  } else {
    return map(function, operands, constants);
  }
}

template <class Op, kernels::Function kFunction, class Signature = typename Op::schema>
struct PointwiseOperator;

template <class Op, kernels::Function kFunction, class Result, class Self, class... Rest>
struct PointwiseOperator<Op, kFunction, Result(Self, Rest...)> {
  static Result run(Self self, Rest... rest) {
    c10::SmallVector<Operand, 3> operands{std::cref(self)};
    kernels::Constants constants{};
    size_t constant_count = 0;
    bool real = true;
    [[maybe_unused]] const auto sort = [&]<class T>(const T& argument) {
      if constexpr (std::is_same_v<T, at::Tensor>) {
        operands.emplace_back(argument);
      } else {
        real &= is_real(argument);
        constants[constant_count++] = real ? argument.toFloat() : 0;
      }
    };
    (sort(rest), ...);
    if (!real || !suits_pointwise(operands)) return bridge::run_on_host<Op>(self, rest...);
    return map_as<Result>(kFunction, self, operands, constants);
  }
};

template <kernels::Function kFunction, class... Ops>
void register_pointwise(torch::Library& library) {
  (library.impl(bridge::full_name<Ops>().c_str(),
                TORCH_FN((PointwiseOperator<Ops, kFunction>::run))),
   ...);
}

}  // namespace softnpu::ops
