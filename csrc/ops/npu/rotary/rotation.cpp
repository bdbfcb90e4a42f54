#include "ops/npu/rotary/rotation.h"

#include <ATen/ExpandUtils.h>

#include "ops/define/checks.h"
#include "ops/define/operator.h"
#include "ops/shared/tensors.h"

namespace softnpu::ops {
namespace {

using kernels::GridIndex;

// Places the leading dimensions of x on the kernel's grid. Those of size 1 are left out, so that
// the innermost loop is not an empty one.
class Grid {
 public:
  explicit Grid(const Tensor& x) {
    size_t free = dims_.size();
    for (int64_t dim = -2; dim >= -x.dim(); --dim) {
      if (x.size(dim) != 1) dims_[--free] = dim;
    }
  }

  GridIndex sizes(const Tensor& tensor) const {
    GridIndex sizes;
    std::ranges::transform(dims_, sizes.begin(), [&](int64_t dim) {
      return dim >= -tensor.dim() ? tensor.size(dim) : 1;
    });
    return sizes;
  }

  kernels::RowGrid rows(const Tensor& tensor) const {
    GridIndex strides = sizes(tensor);
    for (size_t i = 0; i < strides.size(); ++i)
      strides[i] = strides[i] == 1 ? 0 : tensor.stride(dims_[i]);
    return {const_cast<void*>(tensor.const_data_ptr()), kernel_dtype(tensor.scalar_type()),
            strides};
  }

 private:
  static constexpr int64_t kAbsent = -5;
  GridIndex dims_{kAbsent, kAbsent, kAbsent};  // counted from the end, as broadcasting aligns them
};

Tensor dense_rows_in(const Tensor& tensor, at::ScalarType dtype) {
  return with_dense_rows(tensor.scalar_type() == dtype ? tensor : tensor.to(dtype));
}

Pairing pairing_of(const Arguments& args) {
  return args.flag("interleaved") ? Pairing::neighbours : Pairing::halves;
}

std::array<Tensor, 3> checked_operands(const Arguments& args) {
  const Tensor x = args.tensor("x");
  expect_rotatable("x", x);
  for (const char* name : {"cos", "sin"}) expect_rotary_table(name, args.tensor(name), x);
  return {x, args.tensor("cos"), args.tensor("sin")};
}

Results rotation(const Arguments& args) {
  auto [x, cos, sin] = checked_operands(args);
  const Pairing pairing = pairing_of(args);
  const bool transposed = args.flag("transposed");
  if (args.are_fake() || x.numel() == 0) return {x.new_empty_symint(x.sym_sizes())};

  const at::ScalarType dtype = x.scalar_type();
  const bool mixed = cos.scalar_type() != dtype || sin.scalar_type() != dtype;
  x = dense_rows_in(x, dtype);
  cos = dense_rows_in(cos, mixed ? at::kFloat : dtype);
  sin = dense_rows_in(sin, mixed ? at::kFloat : dtype);
  const Tensor out = empty_on(x.device(), x.sizes(), dtype);
  const Grid grid(x);
  kernels::rotate({pairing, transposed, grid.sizes(x), x.size(-1), grid.rows(x), grid.rows(cos),
                   grid.rows(sin), grid.rows(out)});
  return {out};
}

Results table_gradients(const Arguments& args) {
  auto [x, cos, sin] = checked_operands(args);
  Tensor grad = args.tensor("grad");
  expect_alike("grad", grad, x);
  const Pairing pairing = pairing_of(args);
  if (args.are_fake() || x.numel() == 0) {
    return {x.new_zeros_symint(cos.sym_sizes(), at::kFloat),
            x.new_zeros_symint(sin.sym_sizes(), at::kFloat)};
  }

  x = dense_rows_in(x, x.scalar_type());
  grad = dense_rows_in(grad, x.scalar_type());
  const at::DimVector shape = at::infer_size_dimvector(cos.sizes(), sin.sizes());
  const Tensor grad_cos = empty_on(x.device(), shape, at::kFloat);
  const Tensor grad_sin = empty_on(x.device(), shape, at::kFloat);
  const Grid grid(x);
  kernels::rotation_table_gradients({pairing, grid.sizes(x), grid.sizes(grad_cos), x.size(-1),
                                     grid.rows(x), grid.rows(grad), grid.rows(grad_cos),
                                     grid.rows(grad_sin)});
  return {at::sum_to(grad_cos, cos.sizes()), at::sum_to(grad_sin, sin.sizes())};
}

void rotation_gradient(Backward& pass) {
  const Arguments& args = pass.arguments();
  Tensor x = args.tensor("x");
  Tensor grad = pass.grad(0);
  const Tensor cos = args.tensor("cos");
  const Tensor sin = args.tensor("sin");
  const bool transposed = args.flag("transposed");
  if (pass.wants("x")) pass.set("x", rotate(grad, cos, sin, pairing_of(args), !transposed));
  if (!pass.wants("cos") && !pass.wants("sin")) return;
  if (transposed) std::swap(x, grad);
  const auto [grad_cos, grad_sin] = rotary_table_gradients(grad, x, cos, sin, pairing_of(args));
  pass.set("cos", grad_cos);
  pass.set("sin", grad_sin);
}

const Registration registration{
    {.schema =
         "rotate(Tensor x, Tensor cos, Tensor sin, bool interleaved, bool transposed) -> Tensor",
     .body = rotation,
     .gradient = {.formula = rotation_gradient,
                  .inputs = {"x", "cos", "sin"},
                  .saved_inputs = {"x", "cos", "sin"}},
     .namespaces = {"softnpu"}},
    {.schema = "rotary_table_gradients(Tensor grad, Tensor x, Tensor cos, Tensor sin, bool "
               "interleaved) -> (Tensor, Tensor)",
     .body = table_gradients,
     .namespaces = {"softnpu"}},
};

}  // namespace

void expect_rotatable(std::string_view name, const Tensor& x) {
  expect_floating(name, x);
  expect_dims(name, x, 1, 4);
  TORCH_CHECK(x.sym_size(-1) % 2 == 0, name, " must have an even last dimension, but has shape ",
              x.sym_sizes());
}

void expect_rotary_table(std::string_view name, const Tensor& table, const Tensor& x) {
  expect_floating(name, table);
  TORCH_CHECK(table.dim() > 0 && table.sym_size(-1) == x.sym_size(-1) &&
                  at::is_expandable_to(table.sym_sizes(), x.sym_sizes()),
              name, " must broadcast to ", x.sym_sizes(),
              " with the same last dimension, but has shape ", table.sym_sizes());
}

Tensor rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, Pairing pairing,
              bool transposed) {
  const bool interleaved = pairing == Pairing::neighbours;
  return call("softnpu::rotate", {x, cos, sin, interleaved, transposed})[0].toTensor();
}

std::array<Tensor, 2> rotary_table_gradients(const Tensor& grad, const Tensor& x, const Tensor& cos,
                                             const Tensor& sin, Pairing pairing) {
  const Results sums =
      call("softnpu::rotary_table_gradients", {grad, x, cos, sin, pairing == Pairing::neighbours});
  return {sums[0].toTensor(), sums[1].toTensor()};
}

}  // namespace softnpu::ops
