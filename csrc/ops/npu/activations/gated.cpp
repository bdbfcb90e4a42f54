// SwiGLU and GeGLU: one half of a tensor, activated, times the other half.
#include "kernels/gated.h"

#include <ATen/ops/empty.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/shared/tensors.h"

namespace softnpu::ops::THIS_FILE {
namespace {

using kernels::Activation;
using kernels::Matrix;

// The dimensions from `dim` on make one row, so each half of the input is a range of columns.
class Halves {
 public:
  Halves(const Arguments& args, std::string_view name, bool gate_is_left)
      : input_(args.tensor(name).contiguous()),
        shape_(input_.sym_sizes().vec()),
        gate_is_left_(gate_is_left),
        has_data_(!args.are_fake() && input_.numel() > 0) {
    expect_floating(name, input_);
    const int64_t dims = input_.dim();
    TORCH_CHECK(dims > 0, name, " must have a dimension to split, but is a scalar");
    dim_ = (expect_between("dim", args.integer("dim", -1), -dims, dims - 1) + dims) % dims;
    TORCH_CHECK(shape_[dim_] % 2 == 0, name, " must have an even size in dimension ", dim_,
                ", but has shape ", input_.sym_sizes());
    shape_[dim_] = shape_[dim_] / 2;
  }

  Tensor empty_half() const { return at::empty_symint(shape_, input_.options()); }

  // `activated` is optional, and gets the activated gate.
  Tensor product(Activation activation, const Tensor& activated = {}) const {
    Tensor out = empty_half();
    if (!has_data_) return out;
    const Matrix both = InputRows(input_, 2 * width());
    kernels::gated_unit({activation, gate_of(both), linear_of(both), output_rows(out, width()),
                         output_rows(activated, width())});
    return out;
  }

  Tensor gradient(Activation activation, const Tensor& grad_output) const {
    expect_like_half("grad_output", grad_output);
    Tensor grad_input = at::empty_symint(input_.sym_sizes(), input_.options());
    if (!has_data_) return grad_input;
    const Matrix both = InputRows(input_, 2 * width());
    const Matrix grads = output_rows(grad_input, 2 * width());
    kernels::gated_unit_backward({activation, gate_of(both), linear_of(both),
                                  InputRows(grad_output.contiguous(), width()), gate_of(grads),
                                  linear_of(grads)});
    return grad_input;
  }

  void expect_like_half(std::string_view name, const Tensor& tensor) const {
    expect_dtype(name, tensor, input_.scalar_type());
    expect_shape(name, tensor, shape_);
  }

 private:
  int64_t width() const { return c10::multiply_integers(input_.sizes().slice(dim_)) / 2; }

  static Matrix half_of(const Matrix& both, bool left) {
    return both.col_range(kernels::share_of(both.cols, left ? 0 : 1, 2));
  }
  Matrix gate_of(const Matrix& both) const { return half_of(both, gate_is_left_); }
  Matrix linear_of(const Matrix& both) const { return half_of(both, !gate_is_left_); }

  Tensor input_;
  std::vector<c10::SymInt> shape_;  // of a half
  bool gate_is_left_;
  bool has_data_;
  int64_t dim_ = 0;
};

Results swiglu(const Arguments& args) {
  return {Halves(args, "self", /*gate_is_left=*/true).product(Activation::silu)};
}

Results swiglu_backward(const Arguments& args) {
  const Halves halves(args, "self", /*gate_is_left=*/true);
  return {halves.gradient(Activation::silu, args.tensor("grad_output"))};
}

void swiglu_gradient(Backward& pass) {
  const Arguments& args = pass.arguments();
  pass.set("self", call("npu::npu_swiglu_backward", {pass.grad(0), args["self"], args["dim"]})[0]);
}

// npu_gelu_mul names the approximation, and the others number it.
bool uses_tanh(const Arguments& args) {
  if (args["approximate"].isString())
    return expect_one_of("approximate", args.text("approximate"), {"none", "tanh"}) == 1;
  return expect_between("approximate", args.integer("approximate"), 0, 1) == 1;
}

Activation gelu_form(const Arguments& args) {
  return uses_tanh(args) ? Activation::tanh_gelu : Activation::gelu;
}

Results geglu(const Arguments& args) {
  const Halves halves(args, "self", args.flag("activate_left"));
  const Tensor activated = halves.empty_half();
  return {halves.product(gelu_form(args), activated), activated};
}

Results gelu_mul(const Arguments& args) {
  return {Halves(args, "input", /*gate_is_left=*/true).product(gelu_form(args))};
}

Results geglu_backward(const Arguments& args) {
  const Halves halves(args, "self", args.flag("activate_left"));
  // The kernel computes it again, unrounded.
  halves.expect_like_half("gelu", args.tensor("gelu"));
  return {halves.gradient(gelu_form(args), args.tensor("grad_output"))};
}

void geglu_gradient(Backward& pass) {
  const Arguments& args = pass.arguments();
  const std::string_view input = args.has("self") ? "self" : "input";
  pass.set(input, call("softnpu::geglu_backward",
                       {pass.grad(0), args[input], args.integer("dim", -1), uses_tanh(args) ? 1 : 0,
                        args.flag("activate_left", true)})[0]);
}

const Registration registration{
    {.schema = "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
     .body = swiglu,
     .gradient = {.formula = swiglu_gradient, .inputs = {"self"}, .saved_inputs = {"self"}}},
    {.schema = "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
     .body = swiglu_backward},
    {.schema = "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) "
               "-> (Tensor, Tensor)",
     .body = geglu,
     .gradient = {.formula = geglu_gradient, .inputs = {"self"}, .saved_inputs = {"self"}},
     .accepts_cpu = true,
     .notes = "Also takes CPU tensors"},
    {.schema = "npu_gelu_mul(Tensor input, *, str approximate='none') -> Tensor",
     .body = gelu_mul,
     .gradient = {.formula = geglu_gradient, .inputs = {"input"}, .saved_inputs = {"input"}}},
    {.schema = "npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, "
               "int approximate=1, bool activate_left=False) -> Tensor",
     .body = geglu_backward,
     .notes = "Computes the activation again"},
    {.schema = "geglu_backward(Tensor grad_output, Tensor self, int dim, int approximate, "
               "bool activate_left) -> Tensor",
     .body = geglu_backward,
     .accepts_cpu = true,
     .namespaces = {"softnpu"}},
};

}  // namespace
}  // namespace softnpu::ops::THIS_FILE
