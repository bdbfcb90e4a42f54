// Forms of GELU.
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>

#include "ops/fused/checks.h"
#include "ops/fused/operator.h"

namespace softnpu::ops {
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

const Registration registration{
    {.schema = "npu_gelu(Tensor self, *, str approximate='none') -> Tensor",
     .body = gelu,
     .gradient = {.formula = gelu_gradient, .inputs = {"self"}, .saved_inputs = {"self"}}},
    {.schema = "npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor",
     .body = gelu_backward},
};

}  // namespace
}  // namespace softnpu::ops
