// Forms of GELU.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/shared/pointwise.h"

namespace softnpu::ops::THIS_FILE {
namespace {

std::string_view approximation(const Arguments& args) {
  const std::string_view name = args.text("approximate");
  expect_one_of("approximate", name, {"none", "tanh"});
  return name;
}

Results gelu(const Arguments& args) {
  const Tensor x = args.tensor("self");
  expect_floating("self", x);
  return {at::gelu(x, approximation(args))};
}

Results gelu_backward(const Arguments& args) {
  const Tensor x = args.tensor("self");
  const Tensor grad = args.tensor("grad_output");
  expect_floating("self", x);
  expect_alike("grad_output", grad, x);
  return {at::gelu_backward(grad, x, approximation(args))};
}

void gelu_gradient(Backward& pass) {
  const Arguments& args = pass.arguments();
  pass.set("self",
           call("npu::npu_gelu_backward", {pass.grad(0), args["self"], args["approximate"]})[0]);
}

// Fast GELU is x * sigmoid(1.702 x). The inputs are contiguous.
Tensor map_fast_gelu(const Arguments& args, kernels::Function function, Operands inputs) {
  constexpr float kSteepness = 1.702F;
  return args.are_fake() ? at::empty_like(inputs[0]) : map(function, inputs, {kSteepness});
}

Results fast_gelu(const Arguments& args) {
  const Tensor x = args.tensor("self").contiguous();
  expect_floating("self", x);
  return {map_fast_gelu(args, kernels::Function::Swish, {x})};
}

Results fast_gelu_backward(const Arguments& args) {
  const Tensor x = args.tensor("self").contiguous();
  const Tensor grad = args.tensor("grad").contiguous();
  expect_floating("self", x);
  expect_alike("grad", grad, x);
  return {map_fast_gelu(args, kernels::Function::SwishBackward, {grad, x})};
}

void fast_gelu_gradient(Backward& pass) {
  pass.set("self",
           call("npu::npu_fast_gelu_backward", {pass.grad(0), pass.arguments()["self"]})[0]);
}

const Gradient kFastGeluGradient{
    .formula = fast_gelu_gradient, .inputs = {"self"}, .saved_inputs = {"self"}};

const Registration registration{
    {.schema = "npu_gelu(Tensor self, *, str approximate='none') -> Tensor",
     .body = gelu,
     .gradient = {.formula = gelu_gradient, .inputs = {"self"}, .saved_inputs = {"self"}}},
    {.schema =
         "npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor",
     .body = gelu_backward},
    {.schema = "npu_fast_gelu(Tensor self) -> Tensor",
     .body = fast_gelu,
     .gradient = kFastGeluGradient,
     .notes = "`x * sigmoid(1.702 * x)`, as on A2"},
    {.schema = "fast_gelu(Tensor self) -> Tensor",
     .body = fast_gelu,
     .gradient = kFastGeluGradient,
     .notes = "Another name for `npu_fast_gelu`"},
    {.schema = "npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor",
     .body = fast_gelu_backward},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
