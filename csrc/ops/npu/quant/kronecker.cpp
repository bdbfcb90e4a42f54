// FlatQuant: each token, as a matrix, is multiplied from both sides and then rounded to int4.
#include <ATen/TensorOperators.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/npu/quant/quantization.h"

namespace softnpu::ops::THIS_FILE {
namespace {

Results kronecker_quant(const Arguments& args) {
  constexpr double kLargestInt4 = 7;
  const Tensor x = args.tensor("x");
  expect_floating("x", x);
  expect_dims("x", x, 3);
  TORCH_CHECK(x.sym_size(1) > 0 && x.sym_size(2) > 0 && x.sym_size(2) % kInt4PerWord == 0,
              "x must have rows of a multiple of 8 elements, but has shape ", x.sym_sizes());
  const auto factor = [&](std::string_view name, int64_t dim) {
    expect_dtype(name, args.tensor(name), x.scalar_type());
    expect_shape(name, args.tensor(name), {x.sym_size(dim), x.sym_size(dim)});
    return args.tensor(name);
  };
  const Tensor left = factor("kronecker_p1", 1);
  const Tensor right = factor("kronecker_p2", 2);
  const double ratio = args.real("clip_ratio", 1);
  TORCH_CHECK(ratio > 0 && ratio <= 1, "clip_ratio must be above 0 and at most 1, but got ", ratio);
  read_dtype(args, "dst_dtype", at::kInt, {at::kInt});
  if (args.are_fake())
    return {
        x.new_empty_symint({x.sym_size(0), x.sym_size(1), x.sym_size(2) / kInt4PerWord}, at::kInt),
        x.new_empty_symint(x.sym_size(0), at::kFloat)};

  const Tensor flat = left.to(at::kFloat).matmul(x.to(at::kFloat).matmul(right.to(at::kFloat)));
  const Tensor scale = flat.abs().amax({1, 2}) * (ratio / kLargestInt4);
  return {quantize(flat, Scaling::divide, scale.view({x.size(0), 1, 1}), {}, kInt4), scale};
}

const Registration registration{
    {.schema = "npu_kronecker_quant(Tensor x, Tensor kronecker_p1, Tensor kronecker_p2, float? "
               "clip_ratio=None, int? dst_dtype=None, float? dst_type_max=None) -> (Tensor out, "
               "Tensor quant_scale)",
     .body = kronecker_quant,
     .notes = "int4, packed in int32"},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
