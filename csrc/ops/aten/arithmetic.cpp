// Arithmetic on each element. For small tensors the gain is in skipping TensorIterator.
#include <ATen/ScalarOps.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addcdiv_ops.h>
#include <ATen/ops/addcmul_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/lerp_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/sqrt_ops.h>
#include <ATen/ops/sub_ops.h>
#include <torch/library.h>

#include "ops/shared/pointwise_operator.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using at::Tensor;
using kernels::Function;

// A binary operator whose second operand is a tensor, or a number in a tensor's clothes. The
// function for a number takes it as its second constant.
template <class Op, Function kOnTensors, Function kOnNumber, class Signature = typename Op::schema>
struct Binary;

template <class Op, Function kOnTensors, Function kOnNumber, class Result, class Self,
          class... Alpha>
struct Binary<Op, kOnTensors, kOnNumber, Result(Self, const Tensor&, Alpha...)> {
  static Result run(Self self, const Tensor& other, Alpha... alpha) {
    const bool is_number = other.unsafeGetTensorImpl()->is_wrapped_number() && other.is_cpu() &&
                           (other.scalar_type() == at::kDouble || other.scalar_type() == at::kLong);
    if (!is_number || !suits_pointwise({self}) || !(is_real(alpha) && ...)) {
      return PointwiseOperator<Op, kOnTensors>::run(self, other, alpha...);
    }
    const float number = other.scalar_type() == at::kDouble
                             ? static_cast<float>(*other.const_data_ptr<double>())
                             : static_cast<float>(*other.const_data_ptr<int64_t>());
    return map_as<Result>(kOnNumber, self, {self}, {(1 * ... * alpha.toFloat()), number});
  }
};

// ATen's puts the number first, where the CPU kernel rounds it to half precision.
Tensor& multiply_by_scalar_(Tensor& self, const at::Scalar& other) {
  return self.mul_(at::native::wrapped_scalar_tensor(other));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  namespace aten = at::_ops;
  using enum Function;
  m.impl("add.Tensor", TORCH_FN((Binary<aten::add_Tensor, Add, AddNumber>::run)));
  m.impl("add_.Tensor", TORCH_FN((Binary<aten::add__Tensor, Add, AddNumber>::run)));
  m.impl("sub.Tensor", TORCH_FN((Binary<aten::sub_Tensor, Subtract, SubtractNumber>::run)));
  m.impl("sub_.Tensor", TORCH_FN((Binary<aten::sub__Tensor, Subtract, SubtractNumber>::run)));
  m.impl("mul.Tensor", TORCH_FN((Binary<aten::mul_Tensor, Multiply, MultiplyByNumber>::run)));
  m.impl("mul_.Tensor", TORCH_FN((Binary<aten::mul__Tensor, Multiply, MultiplyByNumber>::run)));
  m.impl("mul_.Scalar", TORCH_FN(multiply_by_scalar_));
  m.impl("div.Tensor", TORCH_FN((Binary<aten::div_Tensor, Divide, DivideByNumber>::run)));
  m.impl("div_.Tensor", TORCH_FN((Binary<aten::div__Tensor, Divide, DivideByNumber>::run)));
  register_pointwise<Negate, aten::neg, aten::neg_>(m);
  register_pointwise<SquareRoot, aten::sqrt, aten::sqrt_>(m);
  register_pointwise<AddProduct, aten::addcmul, aten::addcmul_>(m);
  register_pointwise<AddQuotient, aten::addcdiv, aten::addcdiv_>(m);
  register_pointwise<Interpolate, aten::lerp_Scalar, aten::lerp__Scalar>(m);
}

}  // namespace softnpu::ops::THIS_FILE
